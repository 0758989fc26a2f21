import type { StateDeclaration } from "../state/declaration.js";
import { type Block, kindOf } from "./index.js";
import type { Norm, Projection, Shard } from "./parts.js";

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

export function declaredState({ blocks }: HirModule): StateDeclaration[] {
  return blocks.flatMap((block) => Object.values(kindOf(block).state?.(block) ?? {}));
}

export function hasRoutedExperts({ blocks }: HirModule): boolean {
  return blocks.some((block) => kindOf(block).hasRoutedExperts);
}
