import type { AttentionBlock, HirModule } from "../graph/blocks.js";

/** The most tokens in a sequence, and in one step of it. */
export interface Bounds {
  readonly contextTokens: number;
  readonly maxRows: number;
  /** The most tokens that a rejected draft takes back. */
  readonly rollback?: number;
}

/** How much of a sequence its state holds, and so how far it can be taken back without starting again. */
export interface Retention {
  /** Whether the state still serves the first `kept` tokens, once `written` have been run. */
  allows(kept: number, written: number): boolean;
  /** A sequence longer than this has other RoPE frequencies, at all its positions. */
  readonly longAfter: number;
}

/** A step writes all its rows before any of them attends, so its last must not overwrite what its first still sees. */
export function cacheCapacity({ state }: AttentionBlock, { contextTokens, maxRows, rollback = 0 }: Bounds): number {
  return Math.min(contextTokens, (state.window ?? contextTokens) + Math.max(maxRows, rollback + 1));
}

export function retentionOf({ blocks }: HirModule, bounds: Bounds): Retention {
  const attentions = blocks.filter((block) => block.kind === "attention");
  const recurs = blocks.some(({ kind }) => kind === "delta");
  const holds = (block: AttentionBlock, kept: number, written: number): boolean =>
    written - cacheCapacity(block, bounds) <= Math.max(0, kept - (block.state.window ?? kept));
  return {
    allows: (kept, written) =>
      (!recurs || written - kept <= (bounds.rollback ?? 0)) && attentions.every((block) => holds(block, kept, written)),
    longAfter: Math.min(...attentions.flatMap(({ rotary }) => rotary?.long?.after ?? [])),
  };
}
