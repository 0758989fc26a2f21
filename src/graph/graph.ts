import { PlanrunError } from "../host/errors.js";
import { GraphBuilder, type Tensor } from "./builder.js";
import type { Shape } from "./dim.js";
import type { DType } from "./format.js";
import type { GraphData } from "./node.js";
import type { AttrsOf } from "./ops/index.js";

/** A number stands for a constant of the other operand's type. */
export type Operand = Tensor | number;

export interface ReduceOptions {
  /** Default: the last. A negative axis counts from the end. */
  readonly axis?: number;
  /** Keep the axis, with size 1. Default: false. */
  readonly keepDims?: boolean;
}

const builders = new WeakMap<Graph, GraphBuilder>();

/** The graph as it stands. What is added to it later is not in the result. */
export function graphData(graph: Graph): GraphData {
  const data = builders.get(graph)?.toJSON();
  if (!data) throw new PlanrunError("graph_invalid", "a Graph was expected");
  if (data.outputs.length === 0)
    throw new PlanrunError("graph_invalid", "the graph has no output", { hint: "name one with graph.output" });
  return data;
}

function checkedDtype(dtype: DType): DType {
  if (["f32", "i32", "bool"].includes(dtype)) return dtype;
  throw new PlanrunError("graph_invalid", `${JSON.stringify(dtype)} is not a dtype: use f32, i32 or bool`);
}

function axisOf({ shape }: Tensor, axis: number): number {
  if (Number.isInteger(axis) && axis >= -shape.length && axis < shape.length)
    return (axis + shape.length) % shape.length;
  throw new PlanrunError("graph_invalid", `a tensor with ${shape.length} axes has no axis ${axis}`);
}

/** A tensor graph. Elementwise ops broadcast as NumPy's do, and each op checks its shapes as it is added. */
export class Graph {
  readonly #builder = new GraphBuilder();

  constructor() {
    builders.set(this, this.#builder);
  }

  /** A value given with each run. A string in the shape is a symbolic dim, which the run's inputs decide. */
  input(name: string, shape: Shape, dtype: DType = "f32"): Tensor {
    return this.#builder.input(name, shape, checkedDtype(dtype));
  }

  /** A value that is set once, and stays on the device. */
  param(name: string, shape: readonly number[], dtype: DType = "f32"): Tensor {
    return this.#builder.param(name, shape, checkedDtype(dtype));
  }

  output(name: string, value: Tensor): void {
    this.#builder.output(name, value);
  }

  add(a: Operand, b: Operand): Tensor {
    return this.#builder.add(a, b);
  }
  sub(a: Operand, b: Operand): Tensor {
    return this.#builder.sub(a, b);
  }
  mul(a: Operand, b: Operand): Tensor {
    return this.#builder.mul(a, b);
  }
  /** Of i32 it truncates, and a zero divisor counts as 1. */
  div(a: Operand, b: Operand): Tensor {
    return this.#builder.div(a, b);
  }
  minimum(a: Operand, b: Operand): Tensor {
    return this.#builder.apply("minimum", this.#builder.operands(a, b));
  }
  maximum(a: Operand, b: Operand): Tensor {
    return this.#builder.apply("maximum", this.#builder.operands(a, b));
  }
  less(a: Operand, b: Operand): Tensor {
    return this.#builder.apply("less", this.#builder.operands(a, b));
  }
  equal(a: Operand, b: Operand): Tensor {
    return this.#builder.apply("equal", this.#builder.operands(a, b));
  }
  where(condition: Tensor, ifTrue: Operand, ifFalse: Operand): Tensor {
    return this.#builder.apply("where", [condition, ...this.#builder.operands(ifTrue, ifFalse)]);
  }
  cast(x: Tensor, dtype: DType): Tensor {
    return this.#builder.apply("cast", [x], { dtype: checkedDtype(dtype) });
  }

  neg(x: Tensor): Tensor {
    return this.#builder.apply("neg", [x]);
  }
  abs(x: Tensor): Tensor {
    return this.#builder.apply("abs", [x]);
  }
  exp(x: Tensor): Tensor {
    return this.#builder.apply("exp", [x]);
  }
  log(x: Tensor): Tensor {
    return this.#builder.apply("log", [x]);
  }
  sqrt(x: Tensor): Tensor {
    return this.#builder.apply("sqrt", [x]);
  }
  rsqrt(x: Tensor): Tensor {
    return this.#builder.apply("rsqrt", [x]);
  }
  tanh(x: Tensor): Tensor {
    return this.#builder.apply("tanh", [x]);
  }
  sigmoid(x: Tensor): Tensor {
    return this.#builder.apply("sigmoid", [x]);
  }
  relu(x: Tensor): Tensor {
    return this.#builder.apply("relu", [x]);
  }
  silu(x: Tensor): Tensor {
    return this.#builder.apply("silu", [x]);
  }
  /** The exact form, through erf. */
  gelu(x: Tensor): Tensor {
    return this.#builder.apply("gelu", [x]);
  }

  /** a [..., m, k] times b [..., k, n]. The leading axes broadcast. */
  matmul(a: Tensor, b: Tensor): Tensor {
    return this.#builder.apply("matmul", [a, b]);
  }

  reshape(x: Tensor, shape: Shape): Tensor {
    return this.#builder.reshape(x, shape);
  }
  /** Axis i of the result is axis `order[i]` of x. Default: the axes reversed. */
  transpose(x: Tensor, order: readonly number[] = [...x.shape.keys()].reverse()): Tensor {
    return this.#builder.apply("transpose", [x], { order: [...order] });
  }
  /** Positions `start` up to `end` of an axis. A range that does not lie within it is an error. */
  slice(x: Tensor, axis: number, start: number, end: number): Tensor {
    return this.#builder.apply("slice", [x], { axis: axisOf(x, axis), start, length: end - start });
  }
  concat(parts: readonly Tensor[], axis = 0): Tensor {
    return this.#builder.concat(parts, parts.length > 0 ? axisOf(parts[0], axis) : 0);
  }
  /** Rows of `table`. An index outside it reads the nearest row. */
  gather(table: Tensor, indices: Tensor): Tensor {
    return this.#builder.apply("gather", [table, indices]);
  }

  sum(x: Tensor, options?: ReduceOptions): Tensor {
    return this.#reduce("sum", x, options);
  }
  mean(x: Tensor, options?: ReduceOptions): Tensor {
    return this.#reduce("mean", x, options);
  }
  max(x: Tensor, options?: ReduceOptions): Tensor {
    return this.#reduce("max", x, options);
  }
  /** Over the last axis, as the two norms are. */
  softmax(x: Tensor): Tensor {
    return this.#builder.apply("softmax", [x]);
  }
  rmsNorm(x: Tensor, weight: Tensor, { epsilon = 1e-6 }: { epsilon?: number } = {}): Tensor {
    return this.#builder.apply("rms_norm", [x, weight], { epsilon });
  }
  layerNorm(x: Tensor, weight: Tensor, bias: Tensor, { epsilon = 1e-5 }: { epsilon?: number } = {}): Tensor {
    return this.#builder.apply("layer_norm", [x, weight, bias], { epsilon });
  }

  #reduce(kind: AttrsOf<"reduce">["kind"], x: Tensor, options: ReduceOptions = {}): Tensor {
    if (typeof options !== "object") throw new PlanrunError("graph_invalid", `${kind} takes its axis as { axis }`);
    const axis = axisOf(x, options.axis ?? -1);
    const moved =
      axis === x.shape.length - 1 ? x : this.transpose(x, [...[...x.shape.keys()].toSpliced(axis, 1), axis]);
    return this.reshape(
      this.#builder.apply("reduce", [moved], { kind }),
      options.keepDims ? x.shape.with(axis, 1) : x.shape.toSpliced(axis, 1),
    );
  }
}
