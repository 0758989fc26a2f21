import type { DimValues } from "../../../graph/dim.js";
import { PlanrunError } from "../../../host/errors.js";
import type { Host } from "../../../host/host.js";
import { demandAmong, demandKeys } from "../../../host/options.js";
import type { DeviceSpec } from "../../../host/profile.js";
import { quote } from "../../../host/text.js";
import { pool } from "../../../models/encoder/pooling.js";
import { type EncoderSettings, POOLINGS, type Pooling } from "../../../models/encoder/settings.js";
import { noEncoder, readTextSide } from "../../../models/encoder/text-side.js";
import type { GraphModel } from "../../../models/graph-model.js";
import { isGraphModel } from "../../../models/kinds.js";
import type { Model } from "../../../models/model.js";
import type { LeadingTokens } from "../../../models/text/leading-tokens.js";
import { type EncoderThread, type EncoderThreadOptions, PromptEncoder } from "../../../models/text/prompt-encoder.js";
import { type ExecutionPlan, internalsOf } from "../../../plan/execution-plan.js";
import type { Fallback } from "../../fallback.js";
import type { OpenOptions } from "../../loading/placement.js";
import type { GraphSession } from "./graph-session.js";
import { openGraphSession } from "./open-graph.js";
import { Signature } from "./signature.js";

export interface EmbedOptions {
  /** In place of the model's own. */
  readonly pooling?: Pooling;
  readonly normalize?: boolean;
  /** Keep the start of a text that is too long, as sentence-transformers does, and do not refuse it. Default: true. */
  readonly truncate?: boolean;
  readonly signal?: AbortSignal;
}

export interface Embeddings {
  readonly embeddings: readonly Float32Array[];
  /** How many tokens of each text were read. */
  readonly tokens: readonly number[];
  /** The indices of the texts that were cut. */
  readonly truncated: readonly number[];
}

/** A loaded text encoder. */
export interface Embedder {
  readonly device: DeviceSpec;
  readonly fallbacks: readonly Fallback[];
  readonly maxTokens: number;
  /** Each is a text, or its token ids with the special ones. */
  embed(texts: readonly (string | readonly number[])[], options?: EmbedOptions): Promise<Embeddings>;
  dispose(): Promise<void>;
}

const INPUTS = ["input_ids", "attention_mask", "token_type_ids"];
const STATES = ["last_hidden_state", "token_embeddings"];
const [DEFAULT_BATCH, LEAST_LENGTH] = [8, 16];

/** Powers of two and the sizes halfway between, so that few shapes are ever compiled. */
function padded(size: number): number {
  const power = 2 ** Math.floor(Math.log2(size));
  return [power, 1.5 * power, 2 * power].find((own) => own >= size) as number;
}

/** The size of one axis of a batch: the graph's own if it has one, and otherwise any up to the plan's bound. */
function axisOf(
  dim: number | string,
  bounds: DimValues,
  fallback: number,
): { most: number; sizeFor(count: number): number } {
  const most = typeof dim === "number" ? dim : (bounds[dim] ?? fallback);
  return { most, sizeFor: (count) => (typeof dim === "number" ? dim : Math.min(most, padded(count))) };
}

class HostedEmbedder implements Embedder {
  readonly maxTokens: number;
  readonly #session: GraphSession;
  readonly #encoder: PromptEncoder;
  readonly #encoderThread: EncoderThread | undefined;
  readonly #settings: EncoderSettings;
  readonly #names: readonly string[];
  readonly #axes: ReturnType<typeof axisOf>[];

  constructor(
    session: GraphSession,
    { inputs }: Signature,
    encoder: PromptEncoder,
    settings: EncoderSettings,
    bounds: DimValues,
    encoderThread: EncoderThread | undefined,
  ) {
    const shape = inputs.get("input_ids")?.shape ?? [];
    this.#axes = [DEFAULT_BATCH, settings.maxTokens].map((fallback, axis) => axisOf(shape[axis], bounds, fallback));
    this.maxTokens = Math.min(settings.maxTokens, this.#axes[1].most);
    this.#session = session;
    this.#encoder = encoder;
    this.#encoderThread = encoderThread;
    this.#settings = settings;
    this.#names = [...inputs.keys()];
  }

  get device(): DeviceSpec {
    return this.#session.device;
  }

  get fallbacks(): readonly Fallback[] {
    return this.#session.fallbacks;
  }

  async embed(texts: readonly (string | readonly number[])[], options: EmbedOptions = {}): Promise<Embeddings> {
    demandKeys("embed", options, ["pooling", "normalize", "truncate", "signal"]);
    const { pooling, normalize = this.#settings.normalize, truncate = true, signal } = options;
    if (pooling !== undefined) demandAmong("pooling", pooling, POOLINGS);
    if (!Array.isArray(texts)) throw new PlanrunError("input_invalid", "embed takes a list of texts");
    const [rows, truncated] = [[] as number[][], [] as number[]];
    for (const [index, text] of texts.entries()) {
      const { tokens, isCut } =
        typeof text === "string" ? await this.#encode(text, signal) : this.#checked(text, index);
      if (tokens.length === 0) throw new PlanrunError("input_invalid", `text ${index} has no token`);
      if (isCut || tokens.length > this.maxTokens) {
        if (!truncate)
          throw new PlanrunError(
            "context_exceeded",
            `text ${index} is longer than the ${this.maxTokens} tokens that the model reads`,
          );
        truncated.push(index);
        const closing = Number(this.#encoder.tokenizer.isSpecial(tokens[tokens.length - 1]));
        tokens.splice(this.maxTokens - closing, tokens.length - this.maxTokens);
      }
      rows.push(tokens);
    }
    const order = [...rows.keys()].sort((a, b) => rows[b].length - rows[a].length);
    const embeddings: Float32Array[] = [];
    for (let start = 0; start < order.length; start += this.#axes[0].most) {
      signal?.throwIfAborted();
      const batch = order.slice(start, start + this.#axes[0].most);
      const states = await this.#states(batch.map((index) => rows[index]));
      for (const [at, index] of batch.entries())
        embeddings[index] = pool(states[at], { pooling: pooling ? [pooling] : this.#settings.pooling, normalize });
    }
    return { embeddings, tokens: rows.map(({ length }) => length), truncated };
  }

  async dispose(): Promise<void> {
    await Promise.all([this.#session.dispose(), this.#encoderThread?.close()]);
  }

  #encode(text: string, signal: AbortSignal | undefined): LeadingTokens | Promise<LeadingTokens> {
    const request = { text, mostTokens: this.maxTokens, lowerCase: this.#settings.lowerCase };
    return this.#encoderThread?.encode(request, signal) ?? this.#encoder.encode(request);
  }

  /** Ids from another tokenizer would give a vector that means nothing. They are known by lacking this one's frame. */
  #checked(ids: readonly number[], index: number): LeadingTokens {
    if (!Array.isArray(ids) || !ids.every((id) => id === (id | 0) && id >= 0))
      throw new PlanrunError("input_invalid", `text ${index} must be a text, or one or more token ids`);
    const { tokenizer } = this.#encoder;
    const [frame, framed] = ["", "a"].map((text) => tokenizer.encode(text, true));
    const opening = frame.findLastIndex((id, at) => id === framed[at]) + 1;
    if (frame.every((id, at) => id === ids[at < opening ? at : ids.length - frame.length + at]))
      return { tokens: [...ids], isCut: false };
    const shape = [...frame.slice(0, opening), "...", ...frame.slice(opening)].join(", ");
    throw new PlanrunError(
      "input_invalid",
      `the ids of text ${index} are not this model's, which are of the form ${shape}`,
      {
        hint: "send text; LangChain's OpenAIEmbeddings sends tiktoken's ids unless it has check_embedding_ctx_length=False",
      },
    );
  }

  /** For texts with the longest first: the hidden state of each of their tokens. */
  async #states(texts: readonly (readonly number[])[]): Promise<Float32Array[][]> {
    const shape = [this.#axes[0].sizeFor(texts.length), this.#axes[1].sizeFor(Math.max(LEAST_LENGTH, texts[0].length))];
    const inputs = this.#names.map((name) => {
      const data = new Int32Array(shape[0] * shape[1]);
      for (const [row, ids] of texts.entries())
        if (name !== "token_type_ids") data.set(name === "input_ids" ? ids : ids.map(() => 1), row * shape[1]);
      return [name, { shape, data }];
    });
    const outputs = await this.#session.run(Object.fromEntries(inputs));
    // Logits are a task head's, even where there are some for each token.
    const other = Object.entries(outputs).find(([name]) => !name.includes("logits"));
    const found = STATES.map((name) => outputs[name]).find(Boolean) ?? other?.[1];
    if (!found || String(found.shape.slice(0, -1)) !== String(shape))
      throw new PlanrunError("model_unsupported", "the model gives no hidden state for each token");
    const width = found.shape[2];
    return texts.map((ids, row) =>
      ids.map(
        (_, at) =>
          found.data.subarray((row * shape[1] + at) * width, (row * shape[1] + at + 1) * width) as Float32Array,
      ),
    );
  }
}

export async function openEmbedder(
  host: Host,
  plan: ExecutionPlan,
  model: Model | GraphModel,
  options: OpenOptions & EncoderThreadOptions,
): Promise<Embedder> {
  const refuse = (reason: string): never => {
    throw noEncoder(model.files.label, reason);
  };
  if (!isGraphModel(model)) return refuse("it generates text");
  const signature = new Signature(model.graph);
  const stray = [...signature.inputs.keys()].find((name) => !INPUTS.includes(name));
  if (stray !== undefined) refuse(`it has the input ${quote(stray)}`);
  if (signature.inputs.get("input_ids")?.shape.length !== 2 || !signature.inputs.has("attention_mask"))
    refuse("it needs the inputs input_ids and attention_mask");
  const { tokenizer, settings } = await readTextSide(model);
  const encoder = new PromptEncoder(tokenizer);
  return new HostedEmbedder(
    await openGraphSession(host, plan, model, options),
    signature,
    encoder,
    settings,
    internalsOf(plan).data.limits.dims ?? {},
    options.startEncoderThread?.(encoder),
  );
}
