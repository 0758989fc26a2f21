import { MASKED } from "../../graph/ops/attention.js";
import { PlanrunError } from "../../host/errors.js";
import type { Grammar } from "../../host/grammar.js";
import type { Host } from "../../host/host.js";
import { chooseToken, survey } from "../../kernels/sampling.js";
import type { Tokenizer } from "../../models/tokenizer.js";
import type { Choice } from "./sequence.js";
import { drawOf, type Sampling } from "./settings.js";

const vocabularies = new WeakMap<Tokenizer, Uint8Array[]>();

/** Holds a reply to a JSON Schema, by choosing each token again, on the host, among those that the grammar allows. */
export class Constraint {
  readonly #grammar: Grammar;
  readonly #endTokens: ReadonlySet<number>;

  private constructor(grammar: Grammar, endTokens: ReadonlySet<number>) {
    this.#grammar = grammar;
    this.#endTokens = endTokens;
  }

  static async open(
    host: Host,
    tokenizer: Tokenizer | undefined,
    size: number,
    schema: object,
    endTokens: ReadonlySet<number>,
  ): Promise<Constraint> {
    if (!host.openGrammar || !tokenizer)
      throw new PlanrunError("input_invalid", `a JSON Schema needs ${tokenizer ? "Node" : "a tokenizer"}`);
    const vocabulary =
      vocabularies.get(tokenizer) ?? Array.from({ length: size }, (_, token) => tokenizer.bytesOf(token));
    vocabularies.set(tokenizer, vocabulary);
    return new Constraint(await host.openGrammar(vocabulary, schema), endTokens);
  }

  /** Nothing but the end can follow. */
  get isComplete(): boolean {
    const { allowed, mayEnd } = this.#grammar.mask;
    return mayEnd && allowed.every((word) => word === 0);
  }

  /** In place of the device's choice after `tokens`, which must have its logits. */
  async choose(choice: Choice, tokens: readonly number[], sampling: Sampling): Promise<Choice> {
    const { allowed, mayEnd } = this.#grammar.mask;
    const logits = choice.logits as Float32Array;
    const scores = new Float32Array(logits.length);
    for (let token = 0; token < scores.length; token++)
      scores[token] = (allowed[token >> 5] >> (token & 31)) & 1 ? logits[token] : MASKED;
    for (const token of this.#endTokens) scores[token] = mayEnd ? logits[token] : MASKED;
    const draw = drawOf(sampling, tokens.length - 1);
    const chosen = chooseToken(
      scores,
      survey(scores).likeliest,
      Int32Array.from(tokens),
      draw,
      new Float32Array(scores.length),
    );
    if (!(scores[chosen.token] > MASKED / 2))
      throw new PlanrunError("input_invalid", "the JSON Schema allows no token of this model's here");
    const isEnd = this.#endTokens.has(chosen.token);
    if (!isEnd) await this.#grammar.advance(chosen.token);
    if (isEnd || this.isComplete) await this.#grammar.verify();
    return { ...choice, ...chosen };
  }

  close(): void {
    this.#grammar.close();
  }
}
