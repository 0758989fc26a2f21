import type { Format } from "./format.js";

/** What an axis of a weight means. Sharding splits by these, and never needs to know the family. */
export type Axis = "hidden" | "heads" | "kv_heads" | "mlp" | "vocabulary" | "positions";

export interface Weight {
  /** The param that holds it. Two weights with one name are tied. */
  readonly name: string;
  /** A matrix is [outputs, inputs]. */
  readonly shape: readonly number[];
  readonly axes: readonly Axis[];
  /** As the checkpoint stores it. */
  readonly format: Format;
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
}

export type Activation = "silu" | "gelu" | "gelu_tanh" | "relu";

interface BlockBase {
  readonly name: string;
  /** The repeated unit that the block belongs to. Absent for the static blocks at either end. */
  readonly layer?: number;
}

export interface EmbeddingBlock extends BlockBase {
  readonly kind: "embedding";
  readonly tokens: Weight;
  readonly positions?: Weight;
}

/** hidden + output(attention(norm(hidden))) */
export interface AttentionBlock extends BlockBase {
  readonly kind: "attention";
  readonly norm: Norm;
  readonly query: Projection;
  readonly key: Projection;
  readonly value: Projection;
  readonly output: Projection;
  readonly heads: number;
  readonly scale: number;
  readonly ropeFrequencies?: readonly number[];
  /** What the block keeps per position. With a window, it keeps the last `window` positions only. */
  readonly state: { readonly kind: "kv"; readonly heads: number; readonly headSize: number; readonly window?: number };
}

/** hidden + down(activation(gate) * up), or without a gate, hidden + down(activation(up)); both of norm(hidden). */
export interface MlpBlock extends BlockBase {
  readonly kind: "mlp";
  readonly norm: Norm;
  readonly activation: Activation;
  readonly gate?: Projection;
  readonly up: Projection;
  readonly down: Projection;
}

export interface HeadBlock extends BlockBase {
  readonly kind: "head";
  readonly norm: Norm;
  readonly projection: Projection;
}

export type Block = EmbeddingBlock | AttentionBlock | MlpBlock | HeadBlock;

export function weightsOf(block: Block): Weight[] {
  if (block.kind === "embedding") return block.positions ? [block.tokens, block.positions] : [block.tokens];
  const projections =
    block.kind === "attention"
      ? [block.query, block.key, block.value, block.output]
      : block.kind === "mlp"
        ? [block.gate, block.up, block.down]
        : [block.projection];
  return [block.norm, ...projections].flatMap((part) => [part?.weight ?? [], part?.bias ?? []].flat());
}

/** HIR: a language model as a chain of blocks, from tokens to logits. */
export interface HirModule {
  readonly stage: "hir";
  readonly blocks: readonly Block[];
  readonly vocabularySize: number;
  /** The longest sequence that the model was made for. */
  readonly contextTokens: number;
}
