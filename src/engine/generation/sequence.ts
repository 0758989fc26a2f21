import { MAX_HALF } from "../../graph/half.js";
import { causalRowTable } from "../../graph/ops/attention.js";
import { CHOICE_FIELDS, DRAW_FIELDS, SETTING_FIELDS } from "../../graph/ops/sequence.js";
import { invariant, PlanrunError } from "../../host/errors.js";
import type { Phase } from "../../host/geometry.js";
import type { LoweringOptions } from "../../planner/lower/blocks.js";
import { HIDDEN } from "../../planner/lower/blocks.js";
import { type Variant, variantFor } from "../../planner/program.js";
import type { Retention } from "../../planner/retention.js";
import type { KernelListener, Results, RunRequest } from "../pass.js";
import type { Runner } from "../runner.js";
import type { Activation } from "./reply.js";
import { drawOf, type GenerateOptions, type Sampling } from "./settings.js";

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
  /** For a predictor: a hidden state for each token. */
  readonly hidden?: readonly Float32Array[];
}

interface SequenceOptions {
  readonly slot: number;
  readonly kvFormat: LoweringOptions["kvFormat"];
  /** It is a sequence of the model's predictor. */
  readonly predicts?: boolean;
}

const OWN_OUTPUTS = ["next_tokens", "logits", "log_probabilities"];

function joinRows(rows: readonly Float32Array[]): Float32Array {
  const whole = new Float32Array(rows.length * rows[0].length);
  for (const [index, row] of rows.entries()) whole.set(row, index * row.length);
  return whole;
}

/** One sequence's place in a Program's state: the tokens that it holds, and the steps that add to them. */
export class Sequence {
  /** How many it has started. */
  steps = 0;
  readonly #runner: Runner;
  readonly #predicts: boolean;
  readonly #slot: number;
  readonly #kvFormat: SequenceOptions["kvFormat"];
  readonly #retention: Retention;
  #tokens: number[] = [];
  /** The most tokens that have been run since the first. Those beyond the ones held have still overwritten state. */
  #written = 0;
  /** The length that the sequence is known to reach. */
  #horizon = 0;
  /** For each output that has a row for each token: those rows, by position. */
  readonly #rows = new Map<string, (Float32Array | undefined)[]>();
  readonly #inspected: readonly string[];
  /** The phase that each token went through. */
  readonly #phases: Phase[] = [];
  /** Decode steps that have been started, whose tokens are not yet among those held. */
  readonly #inFlight: Promise<Results>[] = [];
  #lastChosen = 0;

  constructor(runner: Runner, retention: Retention, { slot, kvFormat, predicts = false }: SequenceOptions) {
    this.#kvFormat = kvFormat;
    this.#retention = retention;
    this.#runner = runner;
    this.#slot = slot;
    this.#predicts = predicts;
    for (const { name } of this.variant("prefill").manifest.outputs)
      if (!OWN_OUTPUTS.includes(name)) this.#rows.set(name, []);
    this.#inspected = [...this.#rows.keys()].filter((name) => name !== HIDDEN);
  }

  get length(): number {
    return this.#tokens.length;
  }

  /** How many more tokens have the RoPE frequencies of those that it holds. */
  get roomAtFrequency(): number {
    const { longAfter } = this.#retention;
    return this.#horizon > longAfter ? Number.POSITIVE_INFINITY : longAfter - this.length;
  }

  variant(phase: Phase, rows = 1): Variant {
    const variant = variantFor(this.#runner.program, phase, rows, this.#predicts);
    invariant(variant, `the Program has no ${phase} variant`);
    return variant;
  }

  /** The final hidden states from a position on, as far as it still has them. It drops those before the last. */
  takeHidden(from: number): (Float32Array | undefined)[] {
    const rows = this.#rows.get(HIDDEN) ?? [];
    const taken = Array.from({ length: this.length - from }, (_, row) => rows[from + row]);
    rows.fill(undefined, 0, -1);
    return taken;
  }

  /**
   * Forgets all but the start that `prompt` shares, and says how long that is. Its last token is always run again, for
   * the logits. If the state no longer serves that start, it keeps none. Nothing has to be erased on the device.
   */
  truncateFor(prompt: readonly number[], reuse: GenerateOptions["reuse"] = "prompt"): number {
    const kept = this.reusable(prompt, reuse);
    if (kept === 0) this.#written = 0;
    this.#horizon = prompt.length;
    this.keep(kept);
    return kept;
  }

  /** What `truncateFor` would keep. */
  reusable(prompt: readonly number[], reuse: GenerateOptions["reuse"] = "prompt"): number {
    const most = Math.min(
      prompt.length - 1,
      { none: 0, prompt: [...this.#phases, "decode"].indexOf("decode"), all: this.#tokens.length }[reuse],
    );
    let kept = 0;
    // Activations come only from tokens that are run, so a sequence that is inspected keeps none.
    while (this.#inspected.length === 0 && kept < most && this.#tokens[kept] === prompt[kept]) kept++;
    const { allows, longAfter } = this.#retention;
    if (!allows(kept, this.#written) || prompt.length > longAfter !== this.#horizon > longAfter) kept = 0;
    return kept;
  }

  /** Forgets the last tokens, of which the state must allow that. */
  keep(length: number): void {
    for (const list of [this.#tokens, this.#phases, ...this.#rows.values()])
      list.length = Math.min(list.length, length);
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

  /** The inspected activations of its first tokens, or nothing if the Program has none. */
  activations(length: number): Record<string, Activation> | undefined {
    const joined = this.#inspected.map((name) => {
      const rows = this.#rows.get(name)?.slice(0, length) as Float32Array[];
      return [name, { shape: [rows.length, rows[0].length], data: rows.flatMap((row) => Array.from(row)) }];
    });
    return joined.length > 0 ? Object.fromEntries(joined) : undefined;
  }

  /** The most tokens of one step. Where layers are streamed, that is several chunks, which take each layer together. */
  stepTokens(phase: Phase): number {
    const { dims, carry } = this.variant(phase);
    return dims.rows * Math.max(carry?.length ?? 1, this.#runner.chunksPerStep ?? 1);
  }

  /** Appends tokens in one step. With `sampling`, it also chooses the token that follows them. */
  async step(
    phase: Phase,
    tokens: readonly number[],
    sampling?: Sampling,
    options: StepOptions = {},
  ): Promise<Choice | undefined> {
    const results = await this.#advance(phase, tokens, sampling, sampling ? 1 : 0, options);
    return sampling && this.#choiceOf(results, 0, this.length - 1);
  }

  /** Appends tokens in one decode step, and chooses the token after each. A choice is checked only when it is asked for. */
  async verify(
    tokens: readonly number[],
    sampling: Sampling,
    options: StepOptions = {},
  ): Promise<(row: number) => Choice> {
    const start = this.length;
    const results = await this.#advance("decode", tokens, sampling, tokens.length, options);
    return (row) => this.#choiceOf(results, row, start + row);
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
      const results = this.#runOne("decode", {
        ...this.#request([token], this.#inFlight.length, sampling, 1),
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
    return this.#choiceOf(results, 0, this.length - 1);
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
    const { log_probabilities } = await this.#runOne("prefill", {
      dims: { rows: tokens.length, outputs: tokens.length },
      inputs: {
        ...this.#rowInputs(tokens, 0),
        output_rows: Int32Array.from(tokens.keys()),
        targets: Int32Array.from(targets),
      },
    });
    const invalid = log_probabilities.data.findIndex((value) => !Number.isFinite(value));
    if (invalid >= 0) throw this.#notFinite(this.length + invalid);
    this.#append("prefill", tokens);
    return log_probabilities.data as Float32Array;
  }

  async #runOne(phase: Phase, request: RunRequest): Promise<Results> {
    return (await this.#runner.runTogether(this.variant(phase), [request]))[0];
  }

  /** Gives the results of the last chunk, whose last `chosen` rows each choose a token. */
  async #advance(
    phase: Phase,
    tokens: readonly number[],
    sampling: Sampling | undefined,
    chosen: number,
    options: StepOptions,
  ): Promise<Results> {
    await this.#reach(this.length + tokens.length);
    const { logits, onKernel, checkpoint, hidden } = options;
    const outputs = ["next_tokens", ...(logits ? ["logits"] : []), ...this.#rows.keys()];
    const variant = this.variant(phase, tokens.length);
    const requests: RunRequest[] = [];
    for (let start = 0, { rows } = variant.dims; start < tokens.length; start += rows) {
      const { dims, inputs } = this.#request(
        tokens.slice(start, start + rows),
        start,
        sampling,
        start + rows < tokens.length ? 0 : chosen,
      );
      const given = hidden && { [HIDDEN]: joinRows(hidden.slice(start, start + rows)) };
      requests.push({ dims, inputs: { ...inputs, ...given }, outputs, onKernel });
    }
    const results = await this.#runner.runTogether(variant, requests, checkpoint);
    for (const [name, rows] of this.#rows) {
      rows.length = this.length;
      for (const { shape, data } of results.map((chunk) => chunk[name]))
        for (let at = 0; at < data.length; at += shape[1]) rows.push(data.subarray(at, at + shape[1]) as Float32Array);
    }
    this.#append(phase, tokens);
    return results[results.length - 1];
  }

  /** For tokens that lie `ahead` of those that it holds. */
  #request(tokens: readonly number[], ahead: number, sampling: Sampling | undefined, chosen: number): RunRequest {
    const rows = this.#rowInputs(tokens, ahead);
    const output_rows = Int32Array.from({ length: chosen }, (_, index) => tokens.length - chosen + index);
    const [draws, settings] = [
      new Int32Array(chosen * DRAW_FIELDS.length),
      new Float32Array(chosen * SETTING_FIELDS.length),
    ];
    for (const [index, row] of output_rows.entries()) {
      // A predictor's row is one behind the model's that chooses the same token, and must have that row's noise.
      const draw = drawOf(sampling as Sampling, rows.positions[row] + Number(this.#predicts));
      draws.set(
        DRAW_FIELDS.map((field) => (field === "slot" ? this.#slot : draw[field])),
        index * DRAW_FIELDS.length,
      );
      settings.set(
        SETTING_FIELDS.map((field) => draw[field]),
        index * SETTING_FIELDS.length,
      );
    }
    this.steps++;
    return { dims: { rows: tokens.length, outputs: chosen }, inputs: { ...rows, output_rows, draws, settings } };
  }

  #choiceOf({ next_tokens, logits }: Results, row: number, position: number): Choice {
    const words = next_tokens.data.slice(row * CHOICE_FIELDS.length, (row + 1) * CHOICE_FIELDS.length);
    const [token, checksum] = words;
    if (token < 0) throw this.#notFinite(position);
    return {
      token,
      checksum: checksum >>> 0,
      best: new Float32Array(words.buffer)[CHOICE_FIELDS.indexOf("best")],
      logits: logits?.data.subarray(row * logits.shape[1], (row + 1) * logits.shape[1]) as Float32Array | undefined,
    };
  }

  #notFinite(position: number): PlanrunError {
    const message = `the logits at position ${position} are NaN or infinite`;
    if (this.#kvFormat !== "f16")
      return new PlanrunError("logits_invalid", message, { hint: "the checkpoint may be damaged" });
    return new PlanrunError(
      "logits_invalid",
      `${message}: a key or value is beyond ${MAX_HALF}, which limits.kv_dtype f16 cannot hold, or the checkpoint is damaged`,
      { hint: "with limits.kv_dtype: f32, only a damaged checkpoint gives this error" },
    );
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
    const positions = Int32Array.from(tokens, (_, row) => start + row);
    return {
      tokens: Int32Array.from(tokens),
      slots: new Int32Array(tokens.length).fill(this.#slot),
      positions,
      row_table: causalRowTable(this.#slot, positions),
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
