import { clampToI32 } from "../host/numbers.js";
import type { ElementReader } from "./codec.js";
import { dependencies, type Instruction, type Primitive, reduceIdentity, type ScalarCode } from "./scalar.js";

type Compute = (a: number, b: number, c: number) => number;

const float = new Float32Array(1);
const floatBits = new Int32Array(float.buffer);

const FLOAT: Record<Primitive, Compute> = {
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  div: (a, b) => a / b,
  mod: (a, b) => a % b,
  min: (a, b) => Math.min(a, b),
  max: (a, b) => Math.max(a, b),
  neg: (a) => -a,
  abs: Math.abs,
  exp: Math.exp,
  log: Math.log,
  sqrt: Math.sqrt,
  rsqrt: (a) => 1 / Math.sqrt(a),
  tanh: Math.tanh,
  less: (a, b) => Number(a < b),
  equal: (a, b) => Number(a === b),
  select: (a, b, c) => (a ? b : c),
  to_f32: (a) => a,
  to_i32: clampToI32,
  from_bits: (a) => {
    floatBits[0] = a;
    return float[0];
  },
  bits: (a) => {
    float[0] = a;
    return floatBits[0];
  },
};

const INTEGER: Record<Primitive, Compute> = {
  ...FLOAT,
  mul: Math.imul,
  div: (a, b) => a / (b || 1),
  mod: (a, b) => a % (b || 1),
};

/** Runs scalar code for one work item at a time. */
export class Interpreter {
  row = 0;
  column = 0;
  readonly taps: number[] = [];
  readonly values: Float64Array;
  readonly #code: ScalarCode;
  readonly #readers: readonly ElementReader[];

  constructor(code: ScalarCode, readers: readonly ElementReader[]) {
    this.#code = code;
    this.#readers = readers;
    this.values = new Float64Array(code.length);
  }

  /** A function that brings `values` up to date for `roots`. Reductions keep the value that `reducer` gave them. */
  evaluator(roots: readonly number[]): () => void {
    const order = dependencies(this.#code, roots, (id) => this.#code[id].op === "reduce");
    return () => {
      for (const id of order) {
        const instruction = this.#code[id];
        const value = this.#compute(instruction);
        this.values[id] = instruction.type === "f32" ? Math.fround(value) : value | 0;
      }
    };
  }

  /** A function that computes every reduction of the current row. */
  reducer(columns: number): () => void {
    const reductions = this.#code.flatMap((instruction, id) =>
      instruction.op === "reduce" ? [{ id, ...instruction, evaluate: this.evaluator(instruction.args) }] : [],
    );
    return () => {
      for (const { id, kind, args, evaluate } of reductions) {
        let total = reduceIdentity(kind);
        for (this.column = 0; this.column < columns; this.column++) {
          evaluate();
          total = kind === "sum" ? total + this.values[args[0]] : Math.max(total, this.values[args[0]]);
        }
        this.values[id] = Math.fround(total);
      }
    };
  }

  #compute(instruction: Instruction): number {
    const { values } = this;
    const [a = 0, b = 0, c = 0] = instruction.args;
    switch (instruction.op) {
      case "constant":
        return instruction.value;
      case "row":
        return this.row;
      case "column":
        return this.column;
      case "load":
        return this.#readers[instruction.operand](values[a]);
      case "tap":
        return this.taps[instruction.tap];
      case "reduce":
        return Number.NaN;
      default:
        return (instruction.type === "i32" ? INTEGER : FLOAT)[instruction.op](values[a], values[b], values[c]);
    }
  }
}
