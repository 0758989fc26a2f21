import { type Format, isPacked, roundUp } from "../graph/format.js";

/**
 * The cpu backend copies each input row of a linear kernel into the form that its dot products want, once, beside the
 * weights. A staged row has two parts, each only if some weight needs it:
 * - For float weights, the row as f32, padded with zeros to a multiple of 8.
 * - For packed weights, the row quantized in blocks of 32, in bundles of four blocks. Every vector of a bundle has one
 *   block in each 32-bit lane: the blocks' scales, the sums of their first halves, of their second halves and of all
 *   their values, and then their values, as 8 vectors of i8 or 16 of i16.
 */
export const BUNDLE_VALUES = 128;
export const BUNDLE = { scales: 0, halfSums: [16, 32], sums: 48, values: 64, mostBytes: 320 } as const;

export interface Staging {
  readonly floatBytes: number;
  readonly bundles: number;
  readonly rowBytes: number;
}

export function stagingOf(depth: number, weights: readonly Format[]): Staging {
  const floatBytes = weights.every(isPacked) ? 0 : 4 * roundUp(depth, 8);
  const bundles = weights.some(isPacked) ? Math.ceil(depth / BUNDLE_VALUES) : 0;
  return { floatBytes, bundles, rowBytes: floatBytes + bundles * BUNDLE.mostBytes };
}
