import { elementCount } from "./dim.js";
import type { Scalar, ScalarBuilder } from "./scalar.js";

/** `constant` plus the sum of coefficient * atom. */
interface Affine {
  readonly terms: readonly (readonly [atom: Scalar, coefficient: number])[];
  readonly constant: number;
}

function greatestCommonDivisor(a: number, b: number): number {
  return b === 0 ? a : greatestCommonDivisor(b, a % b);
}

/**
 * Index arithmetic that simplifies as it builds. Indices are never negative and each has a known maximum, so most of
 * the divisions that reshapes and broadcasts call for cancel. It also makes equal indices the same scalar, which is how
 * fusion sees that the two outputs of a rotary pair need the same two dot products.
 */
export class Indexing {
  readonly #scalars: ScalarBuilder;
  readonly #affine = new Map<Scalar, Affine>();
  readonly #maximum = new Map<Scalar, number>();

  constructor(scalars: ScalarBuilder) {
    this.#scalars = scalars;
  }

  /** A work item's coordinate, which is below `count`. */
  variable(name: "row" | "column", count: number): Scalar {
    return count === 1 ? this.sum([]) : this.#bounded(this.#scalars.emit({ op: name }, "i32"), count - 1);
  }

  /** Any i32, forced into [0, count). */
  clamp(value: Scalar, count: number): Scalar {
    if (this.#maximumOf(value) < count) return value;
    const scalars = this.#scalars;
    return this.#bounded(scalars.apply("min", scalars.apply("max", value, 0), count - 1), count - 1);
  }

  sum(terms: Affine["terms"], constant = 0): Scalar {
    const coefficients = new Map<Scalar, number>();
    let total = constant;
    for (const [scalar, factor] of terms) {
      const inner = this.#affineOf(scalar);
      total += inner.constant * factor;
      for (const [atom, coefficient] of inner.terms)
        coefficients.set(atom, (coefficients.get(atom) ?? 0) + coefficient * factor);
    }
    const merged = [...coefficients].filter(([, coefficient]) => coefficient !== 0).sort(([a], [b]) => a.id - b.id);
    const parts = merged.map(([atom, coefficient]) =>
      coefficient === 1 ? atom : this.#scalars.mul(atom, coefficient),
    );
    if (total !== 0 || parts.length === 0) parts.push(this.#scalars.constant(total, "i32"));
    const result = parts.reduce((left, right) => this.#scalars.add(left, right));
    this.#affine.set(result, { terms: merged, constant: total });
    return result;
  }

  quotient(value: Scalar, divisor: number): Scalar {
    return this.#divide(value, divisor).quotient;
  }

  remainder(value: Scalar, divisor: number): Scalar {
    return this.#divide(value, divisor).remainder;
  }

  coordinates(flat: Scalar, shape: readonly number[]): Scalar[] {
    return shape.map((size, axis) => this.remainder(this.quotient(flat, elementCount(shape.slice(axis + 1))), size));
  }

  flatten(coordinates: readonly Scalar[], shape: readonly number[]): Scalar {
    return this.sum(coordinates.map((coordinate, axis) => [coordinate, elementCount(shape.slice(axis + 1))]));
  }

  #divide(value: Scalar, divisor: number): { quotient: Scalar; remainder: Scalar } {
    // Only an index into an empty tensor has divisor 0, and such an index is never used.
    if (divisor <= 1) return { quotient: value, remainder: this.sum([]) };
    const { terms, constant } = this.#affineOf(value);
    const whole = terms.filter(([, coefficient]) => coefficient % divisor === 0);
    const rest = terms.filter(([, coefficient]) => coefficient % divisor !== 0);
    const exact = whole.map(([atom, coefficient]) => [atom, coefficient / divisor] as const);
    const [carried, left] = [Math.floor(constant / divisor), constant % divisor];
    if (this.#maximumOf(this.sum(rest, left)) < divisor)
      return { quotient: this.sum(exact, carried), remainder: this.sum(rest, left) };

    // (g*a + b) / (g*d) is a / d for b < g.
    const common = rest.reduce((result, [, coefficient]) => greatestCommonDivisor(result, coefficient), divisor);
    const reduced = this.sum(
      rest.map(([atom, coefficient]) => [atom, coefficient / common]),
      Math.floor(left / common),
    );
    const by = divisor / common;
    const quotient = this.#bounded(this.#scalars.div(reduced, by), Math.floor(this.#maximumOf(reduced) / by));
    const remainder = this.#bounded(this.#scalars.apply("mod", reduced, by), by - 1);
    return {
      quotient: this.sum([...exact, [quotient, 1]], carried),
      remainder: this.sum([[remainder, common]], left % common),
    };
  }

  #affineOf(scalar: Scalar): Affine {
    if (scalar.constant !== undefined) return { terms: [], constant: scalar.constant };
    return this.#affine.get(scalar) ?? { terms: [[scalar, 1]], constant: 0 };
  }

  #bounded(scalar: Scalar, maximum: number): Scalar {
    this.#maximum.set(scalar, maximum);
    return scalar;
  }

  /** Infinite for a value that may be anything, a negative one included. */
  #maximumOf(scalar: Scalar): number {
    const { terms, constant } = this.#affineOf(scalar);
    if (constant < 0) return Number.POSITIVE_INFINITY;
    return terms.reduce(
      (sum, [atom, coefficient]) => sum + coefficient * (this.#maximum.get(atom) ?? Number.POSITIVE_INFINITY),
      constant,
    );
  }
}
