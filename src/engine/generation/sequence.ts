import { CHOICE_FIELDS, DRAW_FIELDS, SETTING_FIELDS } from "../../graph/ops/sequence.js";
import type { TensorValue } from "../../graph/param.js";
import { invariant, PlanrunError } from "../../host/errors.js";
import type { Phase } from "../../host/profile.js";
import type { Variant } from "../../planner/program.js";
import type { Retention } from "../../planner/retention.js";
import type { Executor } from "../executor.js";
import type { KernelListener, Results, RunRequest } from "../pass.js";
import type { Activation } from "./reply.js";
import type { GenerateOptions, Sampling } from "./settings.js";

export interface Choice {
  readonly token: number;
  /** Of all the logits. */
  readonly checksum: number;
  /** The greatest score. */
  readonly best: number;
  readonly logits?: Float32Array;
}

export interface StepOptions {
  readonly logits?: boolean;
  readonly onKernel?: KernelListener;
  /** May throw between the stages of a step. */
  readonly checkpoint?: () => void;
}

const OWN_OUTPUTS = ["next_tokens", "logits", "log_probabilities"];

/** One sequence's place in a Program's state: the tokens that it holds, and the steps that add to them. */
export class Sequence {
  /** How many it has started. */
  steps = 0;
  readonly #executor: Executor;
  readonly #slot: number;
  readonly #retention: Retention;
  #tokens: number[] = [];
  /** The most tokens that have been run since the first. Those beyond the ones held have still overwritten state. */
  #written = 0;
  /** The length that the sequence is known to reach. */
  #horizon = 0;
  /** For each inspected activation, its rows from each step since the sequence was last emptied. */
  readonly #inspected = new Map<string, TensorValue[]>();
  /** The phase that each token went through. */
  readonly #phases: Phase[] = [];
  /** Decode steps that have been started, whose tokens are not yet among those held. */
  readonly #inFlight: Promise<Results>[] = [];
  #lastChosen = 0;

  constructor(executor: Executor, slot: number, retention: Retention) {
    this.#retention = retention;
    this.#executor = executor;
    this.#slot = slot;
    for (const { name } of this.variant("prefill").manifest.outputs)
      if (!OWN_OUTPUTS.includes(name)) this.#inspected.set(name, []);
  }

  variant(phase: Phase): Variant {
    const variant = this.#executor.program.variants.find((candidate) => candidate.phase === phase);
    invariant(variant, `the Program has no ${phase} variant`);
    return variant;
  }

  /**
   * Forgets all but the start that `prompt` shares, and says how long that is. Its last token is always run again, for
   * the logits. If the state no longer serves that start, it keeps none. Nothing has to be erased on the device.
   */
  truncateFor(prompt: readonly number[], reuse: GenerateOptions["reuse"] = "prompt"): number {
    const most = Math.min(
      prompt.length - 1,
      { none: 0, prompt: [...this.#phases, "decode"].indexOf("decode"), all: this.#tokens.length }[reuse],
    );
    let kept = 0;
    // Activations come only from tokens that are run, so a sequence that is inspected keeps none.
    for (const steps of this.#inspected.values()) steps.length = 0;
    while (this.#inspected.size === 0 && kept < most && this.#tokens[kept] === prompt[kept]) kept++;
    const { allows, longAfter } = this.#retention;
    if (!allows(kept, this.#written) || prompt.length > longAfter !== this.#horizon > longAfter) kept = 0;
    if (kept === 0) this.#written = 0;
    this.#horizon = prompt.length;
    this.#tokens.length = kept;
    this.#phases.length = kept;
    return kept;
  }

  /** The ranges of its tokens that were decoded, not prefilled. */
  decodedSpans(): [number, number][] {
    const spans: [number, number][] = [];
    for (const [at, phase] of this.#phases.entries()) {
      if (phase !== "decode") continue;
      if (this.#phases[at - 1] === "decode") spans[spans.length - 1][1]++;
      else spans.push([at, at + 1]);
    }
    return spans;
  }

  /** The inspected activations of every token that the sequence holds, or nothing if the Program has none. */
  activations(): Record<string, Activation> | undefined {
    const joined = [...this.#inspected].map(([name, steps]) => [
      name,
      { shape: [this.#tokens.length, steps[0].shape[1]], data: steps.flatMap(({ data }) => Array.from(data)) },
    ]);
    return joined.length > 0 ? Object.fromEntries(joined) : undefined;
  }

  /** The most tokens of one step. Where layers are streamed, that is several chunks, which take each layer together. */
  stepTokens(phase: Phase): number {
    const { dims, carry } = this.variant(phase);
    return dims.rows * (carry?.length ?? 1);
  }

  /** Appends tokens in one step. With `sampling`, it also chooses the token that follows them. */
  async step(
    phase: Phase,
    tokens: readonly number[],
    sampling?: Sampling,
    options: StepOptions = {},
  ): Promise<Choice | undefined> {
    await this.#reach(this.#tokens.length + tokens.length);
    const outputs = ["next_tokens", ...(options.logits ? ["logits"] : []), ...this.#inspected.keys()];
    const variant = this.variant(phase);
    const requests: RunRequest[] = [];
    for (let start = 0, { rows } = variant.dims; start < tokens.length; start += rows) {
      const request = this.#request(
        tokens.slice(start, start + rows),
        start,
        start + rows < tokens.length ? undefined : sampling,
      );
      requests.push({ ...request, outputs, onKernel: options.onKernel });
    }
    const results = await this.#executor.runTogether(variant, requests, options.checkpoint);
    for (const [name, steps] of this.#inspected) steps.push(...results.map((chunk) => chunk[name]));
    this.#append(phase, tokens);
    return sampling && this.#choiceOf(results[results.length - 1]);
  }

  /**
   * Appends the token that was last chosen, and chooses the next. If the Program has lanes, it starts up to `further`
   * more steps, which take their tokens on the device, so that the device never waits. `settle` must follow the last.
   */
  async decode(token: number, sampling: Sampling, further: number): Promise<Choice> {
    const { lanes = [] } = this.variant("decode");
    const { longAfter } = this.#retention;
    const length = this.#tokens.length + 1;
    if (lanes.length === 0) return (await this.step("decode", [token], sampling)) as Choice;
    await this.#reach(length);
    const wanted = Math.min(lanes.length, 1 + further, length > longAfter ? lanes.length : 1 + longAfter - length);
    while (this.#inFlight.length < wanted) {
      const feed = this.#inFlight.length > 0 ? { output: "next_tokens", input: "tokens" } : undefined;
      const lane = (length + this.#inFlight.length) % lanes.length;
      const results = this.#executor.run(this.variant("decode"), {
        ...this.#request([token], this.#inFlight.length, sampling),
        outputs: ["next_tokens"],
        lane,
        feed,
      });
      // Its failure is met when it is waited for.
      results.catch(() => {});
      this.#inFlight.push(results);
    }
    const results = await this.#inFlight[0];
    this.#inFlight.shift();
    this.#append("decode", [token]);
    this.#lastChosen = results.next_tokens.data[0];
    return this.#choiceOf(results);
  }

  /** Waits for the steps that were started in vain. The state holds their tokens, so the sequence does too. */
  async settle(): Promise<void> {
    for (const outcome of await Promise.allSettled(this.#inFlight.splice(0))) {
      if (outcome.status === "rejected") return;
      this.#append("decode", [this.#lastChosen]);
      this.#lastChosen = outcome.value.next_tokens.data[0];
    }
  }

  /** In a Program that scores: appends tokens, and gives the log of the probability that each has for its target. */
  async score(tokens: readonly number[], targets: readonly number[]): Promise<Float32Array> {
    const { log_probabilities } = await this.#executor.run(this.variant("prefill"), {
      dims: { rows: tokens.length, outputs: tokens.length },
      inputs: {
        ...this.#rowInputs(tokens, 0),
        output_rows: Int32Array.from(tokens.keys()),
        targets: Int32Array.from(targets),
      },
    });
    this.#append("prefill", tokens);
    return log_probabilities.data as Float32Array;
  }

  /** For tokens that lie `ahead` of those that it holds. */
  #request(tokens: readonly number[], ahead: number, sampling: Sampling | undefined): RunRequest {
    const rows = this.#rowInputs(tokens, ahead);
    const last = tokens.length - 1;
    const draw = sampling && {
      ...sampling,
      slot: this.#slot,
      position: rows.positions[last],
      topK: Math.min(sampling.topK, 2 ** 31 - 1),
      seedLow: sampling.seed % 2 ** 32,
      seedHigh: Math.floor(sampling.seed / 2 ** 32),
    };
    this.steps++;
    return {
      dims: { rows: tokens.length, outputs: draw ? 1 : 0 },
      inputs: {
        ...rows,
        output_rows: Int32Array.from(draw ? [last] : []),
        draws: Int32Array.from(draw ? DRAW_FIELDS.map((field) => draw[field]) : []),
        settings: Float32Array.from(draw ? SETTING_FIELDS.map((field) => draw[field]) : []),
      },
    };
  }

  #choiceOf({ next_tokens, logits }: Results): Choice {
    const [token, checksum] = next_tokens.data;
    if (token < 0) {
      throw new PlanrunError(
        "logits_invalid",
        `the logits at position ${this.#tokens.length - 1} are NaN or infinite`,
        {
          hint: "the checkpoint may be damaged",
        },
      );
    }
    return {
      token,
      checksum: checksum >>> 0,
      best: new Float32Array(next_tokens.data.buffer)[CHOICE_FIELDS.indexOf("best")],
      logits: logits?.data as Float32Array | undefined,
    };
  }

  /** A sequence that outgrows LongRoPE's short frequencies is run again with the long ones, as transformers does. */
  async #reach(length: number): Promise<void> {
    const { longAfter } = this.#retention;
    if (this.#horizon <= longAfter && length > longAfter) {
      const held = [...this.#tokens];
      const chunk = this.stepTokens("prefill");
      this.truncateFor(held, "none");
      this.#horizon = length;
      for (let start = 0; start < held.length; start += chunk)
        await this.step("prefill", held.slice(start, start + chunk));
    }
    this.#horizon = Math.max(this.#horizon, length);
  }

  /** Counts the rows as written from now, since a step that fails may have changed the state. */
  #rowInputs(tokens: readonly number[], ahead: number): Record<string, Int32Array> {
    const start = this.#tokens.length + ahead;
    this.#written = Math.max(this.#written, start + tokens.length);
    return {
      tokens: Int32Array.from(tokens),
      slots: new Int32Array(tokens.length).fill(this.#slot),
      positions: Int32Array.from(tokens, (_, row) => start + row),
      lengths: new Int32Array(tokens.length).fill(this.#horizon),
    };
  }

  #append(phase: Phase, tokens: readonly number[]): void {
    for (const token of tokens) {
      this.#tokens.push(token);
      this.#phases.push(phase);
    }
  }
}
