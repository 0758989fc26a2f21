import type { Format } from "./format.js";
import type { Span } from "./param.js";
import type { RopeRecipe } from "./table.js";

/** What an axis of a weight means. Sharding splits by these, and never needs to know the family. */
export type Axis =
  "hidden" | "heads" | "kv_heads" | "mlp" | "vocabulary" | "positions" | "experts" | "channels" | "taps" | "head_size";

export interface Weight {
  /** The param that holds it. Two weights with one name are tied. */
  readonly name: string;
  /** A matrix is [outputs, inputs], and a stack of experts [experts, outputs, inputs]. */
  readonly shape: readonly number[];
  readonly axes: readonly Axis[];
  /** As the checkpoint stores it. */
  readonly format: Format;
  /** For one rank's part of a weight: the whole one's name and shape, and what it holds of each axis. */
  readonly cut?: {
    readonly of: string;
    readonly shape: readonly number[];
    readonly spans: readonly (readonly Span[])[];
  };
}

export interface Projection {
  readonly weight: Weight;
  readonly bias?: Weight;
}

export interface Norm {
  readonly kind: "rms_norm" | "layer_norm";
  readonly epsilon: number;
  readonly weight: Weight;
  readonly bias?: Weight;
  /** The checkpoint stores the weight less 1. */
  readonly zeroCentred?: boolean;
}

/** Rotary embedding of a head's first values, two for each frequency. `long` serves sequences longer than its `after`. */
export interface Rotary extends Omit<RopeRecipe, "kind"> {
  /** A pair is two neighbours, and not one value from each half. */
  readonly adjacent?: boolean;
}

export type Activation = "silu" | "gelu" | "gelu_tanh" | "relu";

interface BlockBase {
  readonly name: string;
  /** The repeated unit that the block belongs to. Absent for the static blocks at either end. */
  readonly layer?: number;
  /** If this is a part of a block: the ranks that have its parts. Their results are summed, or for the head, joined on the first. */
  readonly peers?: readonly number[];
}

export interface EmbeddingBlock extends BlockBase {
  readonly kind: "embedding";
  readonly tokens: Weight;
  readonly positions?: Weight;
  /** That of the first row of `tokens`. Default: 0. */
  readonly firstToken?: number;
  /** Multiplies a token's row. */
  readonly scale?: number;
}

/** hidden + postNorm(f(norm(hidden))) */
interface ResidualBlock extends BlockBase {
  readonly norm: Norm;
  readonly postNorm?: Norm;
}

/** output(attention(query, key, value) * sigmoid(gate)) */
export interface AttentionBlock extends ResidualBlock {
  readonly kind: "attention";
  readonly gate?: Projection;
  /** Of each head, before it is rotated. */
  readonly queryNorm?: Norm;
  readonly keyNorm?: Norm;
  readonly query: Projection;
  readonly key: Projection;
  readonly value: Projection;
  readonly output: Projection;
  readonly heads: number;
  readonly scale: number;
  readonly rotary?: Rotary;
  /** What the block keeps per position. With a window, it keeps the last `window` positions only. */
  readonly state: { readonly kind: "kv"; readonly heads: number; readonly headSize: number; readonly window?: number };
}

/** output(outputNorm(the gated delta rule over the convolution of mixed) * silu(gate)) */
export interface DeltaBlock extends ResidualBlock {
  readonly kind: "delta";
  /** Queries, keys and values, one after another. */
  readonly mixed: Projection;
  /** [channels, taps], the oldest tap first. */
  readonly convolution: Weight;
  /** Its sigmoid is how strongly a head stores the new value. */
  readonly strength: Projection;
  /** A head's state is multiplied by exp(rate * softplus(step)). */
  readonly step: Projection;
  readonly rate: Weight;
  /** The checkpoint stores log(-rate). */
  readonly rateIsLogarithm: boolean;
  readonly gate: Projection;
  readonly outputNorm: Norm;
  readonly output: Projection;
  readonly keyHeads: number;
  /** Head h reads the key head h % keyHeads. Otherwise neighbouring heads share one. */
  readonly tiled: boolean;
  readonly state: {
    readonly kind: "recurrent";
    readonly heads: number;
    readonly keySize: number;
    readonly valueSize: number;
  };
}

/** down(activation(gate) * up), or without a gate, down(activation(up)) */
export interface MlpBlock extends ResidualBlock {
  readonly kind: "mlp";
  readonly activation: Activation;
  readonly gate?: Projection;
  readonly up: Projection;
  readonly down: Projection;
}

/** The gated MLPs of the `active` experts that the router scores highest, mixed by the softmax of their scores. */
export interface ExpertsBlock extends ResidualBlock {
  readonly kind: "experts";
  readonly router: Weight;
  /** The first of those that the stacks hold. Default: 0. */
  readonly firstExpert?: number;
  readonly active: number;
  /** The softmax is over the active experts alone. */
  readonly renormalize: boolean;
  readonly activation: Activation;
  readonly gate: Weight;
  readonly up: Weight;
  readonly down: Weight;
}

export interface HeadBlock extends BlockBase {
  readonly kind: "head";
  readonly norm: Norm;
  readonly projection: Projection;
  /** Logits become softCap * tanh(logit / softCap). */
  readonly softCap?: number;
}

export type Block = EmbeddingBlock | AttentionBlock | DeltaBlock | MlpBlock | ExpertsBlock | HeadBlock;

export function weightsOf(part: object): Weight[] {
  if ("axes" in part) return [part as Weight];
  return Object.values(part).flatMap((inner) => (typeof inner === "object" ? weightsOf(inner) : []));
}

/** Multi-token prediction: from a position's final hidden state and the next token, to the token after that. */
export interface Predictor {
  /** Default: the first of the model's blocks, which a later stage of a pipeline lacks. */
  readonly embedding?: Block;
  readonly tokenNorm: Norm;
  readonly hiddenNorm: Norm;
  /** Of the two normed rows side by side, the token's first. */
  readonly join: Projection;
  readonly blocks: readonly Block[];
  /** Before the model's own head. */
  readonly norm: Norm;
}

/** Where one rank's part of a model stands among the others of its replica. */
export interface Shard {
  readonly rank: number;
  /** Of the ranks that end a block with the same hidden state, this is the one that hands it to the host. */
  readonly reports: boolean;
  /** In a pipeline. */
  readonly previous?: number;
  readonly next?: number;
}

/** HIR: a language model as a chain of blocks, from tokens to logits. */
export interface HirModule {
  readonly stage: "hir";
  readonly blocks: readonly Block[];
  readonly vocabularySize: number;
  /** The longest sequence that the model was made for. */
  readonly contextTokens: number;
  /** The model scores given tokens, and chooses none. */
  readonly scoring?: boolean;
  /** Present if a plan drafts with the one or the other. */
  readonly predictor?: Predictor;
  readonly drafter?: HirModule;
  readonly shard?: Shard;
}
