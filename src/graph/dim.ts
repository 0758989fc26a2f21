import { PlanrunError } from "../host/errors.js";

/**
 * A size: a number, a symbol such as "batch", or a polynomial of symbols such as "2*batch*seq+3". Polynomials are kept
 * in one canonical spelling, so two dims are provably equal exactly when they are `===`.
 */
export type Dim = number | string;
export type Shape = readonly Dim[];
export type DimValues = Readonly<Record<string, number>>;

/** Coefficients by monomial; a monomial is its sorted symbols joined by "*", and "" for the constant. */
type Polynomial = Map<string, number>;

const SYMBOL = /^[A-Za-z_][A-Za-z0-9_]*$/;

function parse(dim: Dim): Polynomial {
  const polynomial: Polynomial = new Map();
  for (const term of String(dim).split("+")) {
    const factors = term.split("*").map((factor) => factor.trim());
    const monomial = factors
      .filter((factor) => SYMBOL.test(factor))
      .sort()
      .join("*");
    const coefficient = factors.reduce((product, factor) => product * (SYMBOL.test(factor) ? 1 : Number(factor)), 1);
    if (!factors.every((factor) => SYMBOL.test(factor) || /^\d+$/.test(factor))) {
      throw new PlanrunError("graph_invalid", `${JSON.stringify(dim)} is not a dim: use a whole number or a name`);
    }
    polynomial.set(monomial, (polynomial.get(monomial) ?? 0) + coefficient);
  }
  return polynomial;
}

function print(polynomial: Polynomial): Dim {
  const terms = [...polynomial].filter(([, coefficient]) => coefficient !== 0).sort(([a], [b]) => (a < b ? 1 : -1));
  if (terms.every(([monomial]) => monomial === "")) return polynomial.get("") ?? 0;
  return terms
    .map(([monomial, coefficient]) =>
      monomial && coefficient === 1 ? monomial : [coefficient, monomial].filter(Boolean).join("*"),
    )
    .join("+");
}

export function canonicalDim(dim: Dim): Dim {
  const isPlain = typeof dim === "number" ? Number.isSafeInteger(dim) && dim >= 0 : SYMBOL.test(dim);
  return isPlain ? dim : print(parse(dim));
}

export function addDims(left: Dim, right: Dim): Dim {
  return canonicalDim(`${left}+${right}`);
}

export function multiplyDims(left: Dim, right: Dim): Dim {
  if (typeof left === "number" && typeof right === "number") return left * right;
  if (left === 1 || right === 1) return left === 1 ? right : left;
  // Nearly every product is of rows and a width.
  const [, coefficient = 1, symbol] =
    (typeof right === "number" && right > 1 && /^(?:(\d+)\*)?([A-Za-z_]\w*)$/.exec(String(left))) || [];
  if (symbol && Number(coefficient) > 0) return `${Number(coefficient) * Number(right)}*${symbol}`;
  const terms = (dim: Dim): string[] => String(dim).split("+");
  return canonicalDim(
    terms(left)
      .flatMap((a) => terms(right).map((b) => `${a}*${b}`))
      .join("+"),
  );
}

export function elementCount(shape: readonly number[]): number;
export function elementCount(shape: Shape): Dim;
export function elementCount(shape: Shape): Dim {
  return shape.reduce(multiplyDims, 1);
}

export function symbolsOf(dim: Dim): string[] {
  return typeof dim === "number" ? [] : [...new Set(dim.split(/[*+]/).filter((factor) => SYMBOL.test(factor)))];
}

export function bindDim(dim: Dim, values: DimValues): number {
  if (typeof dim === "number") return dim;
  const factorValue = (factor: string): number => {
    if (!SYMBOL.test(factor)) return Number(factor);
    if (Object.hasOwn(values, factor)) return values[factor];
    throw new PlanrunError("input_invalid", `the dim "${factor}" has no value`);
  };
  return dim.split("+").reduce((sum, term) => sum + elementCount(term.split("*").map(factorValue)), 0);
}

export function bindShape(shape: Shape, values: DimValues): number[] {
  return shape.map((dim) => bindDim(dim, values));
}

export function isConcrete(shape: Shape): shape is readonly number[] {
  return shape.every((dim) => typeof dim === "number");
}

export function sameShape(left: Shape, right: Shape): boolean {
  return left.length === right.length && left.every((dim, axis) => dim === right[axis]);
}

export function formatShape(shape: Shape): string {
  return `[${shape.join(", ")}]`;
}
