import { type LazyParam, readParam } from "./param.js";

export interface Frequencies {
  /** Radians per position, for each pair of a head's values. */
  readonly values: readonly number[];
  /** The param that holds a divisor for each. It is read at load, so that planning needs no weight. */
  readonly divisors?: string;
}

/** How to compute a constant tensor on the host. It is data, so that a Program can carry it. */
export type TableRecipe = RopeRecipe | { readonly kind: "values"; readonly values: readonly number[] };

export interface RopeRecipe {
  readonly kind: "rope";
  readonly frequencies: Frequencies;
  readonly amplitude: number;
  /** From row `after` on, positions start again at 0, with these frequencies. */
  readonly long?: { readonly after: number; readonly frequencies: Frequencies };
}

async function resolved(
  { values, divisors }: Frequencies,
  paramNamed: (name: string) => LazyParam,
): Promise<readonly number[]> {
  if (divisors === undefined) return values;
  const read = await readParam(paramNamed(divisors));
  return values.map((value, pair) => Math.fround(value / read[pair]));
}

/**
 * Row p holds cos and sin of p * frequency, for each frequency in turn. Drivers' `sin` is poor at large angles, so this
 * is not left to a kernel. The angle is rounded to f32, as it was when the models were trained.
 */
export function lazyAngles(
  { frequencies, amplitude, long }: RopeRecipe,
  shape: readonly number[],
  paramNamed: (name: string) => LazyParam,
): LazyParam {
  return {
    format: "f32",
    shape,
    async read(firstRow, rowCount, target) {
      const first = await resolved(frequencies, paramNamed);
      const second = long ? await resolved(long.frequencies, paramNamed) : first;
      const values = new Float32Array(target.buffer, target.byteOffset, rowCount * first.length * 2);
      let at = 0;
      for (let row = firstRow; row < firstRow + rowCount; row++) {
        const [position, own] = long && row >= long.after ? [row - long.after, second] : [row, first];
        for (const frequency of own) {
          const angle = Math.fround(position * frequency);
          values[at++] = amplitude * Math.cos(angle);
          values[at++] = amplitude * Math.sin(angle);
        }
      }
    },
  };
}
