import { PlanrunError } from "../host/errors.js";
import type { GraphBuilder, Tensor } from "./builder.js";
import type { Dim, Shape } from "./dim.js";
import { readDocument } from "./document/read.js";
import type { GraphDocument } from "./document/schema.js";
import { writeDocument } from "./document/write.js";
import type { DType } from "./format.js";
import type { GraphData } from "./node.js";
import type { DotAttentionAttrs } from "./ops/dot-attention.js";
import { demandBoundedSize, Scopes } from "./scopes.js";

/** A number stands for a constant of the other operand's type. */
export type Operand = Tensor | number;

export interface ReduceOptions {
  /** One, several, or "all". Default: the last. A negative axis counts from the end. */
  readonly axis?: number | readonly number[] | "all";
  /** Keep the axes, with size 1. Default: false. */
  readonly keepDims?: boolean;
}

export type AttentionOptions = DotAttentionAttrs;

export interface RopeOptions {
  /** Default: 10,000. */
  readonly base?: number;
  /** The longest sequence. Default: the size of that axis, or 4,096 if it is symbolic. */
  readonly maxPositions?: number;
  /** A pair is two neighbours, and not one value from each half. */
  readonly adjacent?: boolean;
}

/** One tensor, or a list of them. */
export type Results = Tensor | readonly Tensor[];

const builders = new WeakMap<Graph, GraphBuilder>();

/** The graph as it stands. What is added to it later is not in the result. */
export function graphData(graph: Graph): GraphData {
  const data = builders.get(graph)?.toJSON();
  if (!data) throw new PlanrunError("graph_invalid", "a Graph was expected");
  if (data.outputs.length === 0)
    throw new PlanrunError("graph_invalid", "the graph has no output", { hint: "name one with graph.output" });
  demandBoundedSize(data);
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
  readonly #scopes = new Scopes();

  constructor() {
    builders.set(this, this.#scopes.root);
  }

  /** From what `toJSON` gives, or its text. */
  static fromJSON(document: GraphDocument | string): Graph {
    const graph = new Graph();
    readDocument(document, graph.#scopes);
    return graph;
  }

  toJSON(): GraphDocument {
    return writeDocument(graphData(this));
  }

  get #builder(): GraphBuilder {
    return this.#scopes.current;
  }

  /** A value given with each run. A string in the shape is a symbolic dim, which the run's inputs decide. */
  input(name: string, shape: Shape, dtype: DType = "f32"): Tensor {
    return this.#scopes.root.input(name, shape, checkedDtype(dtype));
  }

  /** A value that is set once, and stays on the device. */
  param(name: string, shape: readonly number[], dtype: DType = "f32"): Tensor {
    return this.#scopes.root.param(name, shape, checkedDtype(dtype));
  }

  /** Values that are part of the graph. The default shape is a number's, or a list's. */
  constant(values: number | ArrayLike<number>, shape?: readonly number[], dtype: DType = "f32"): Tensor {
    const [list, own] = typeof values === "number" ? [[values], []] : [Array.from(values), [values.length]];
    return this.#builder.constant(list, shape ?? own, checkedDtype(dtype));
  }

  /** The i32 values from 0 to below `length`. */
  arange(length: Dim): Tensor {
    return this.#builder.apply("arange", [], { length });
  }

  /** The value of a dim, as a scalar. */
  size(dim: Dim, dtype: "f32" | "i32" = "f32"): Tensor {
    return this.#builder.apply("size", [], { dim, dtype: checkedDtype(dtype) });
  }

  output(name: string, value: Tensor): void {
    this.#scopes.root.output(name, value);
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
    return this.#builder.less(a, b);
  }
  equal(a: Operand, b: Operand): Tensor {
    return this.#builder.equal(a, b);
  }
  where(condition: Tensor, ifTrue: Operand, ifFalse: Operand): Tensor {
    return this.#builder.where(condition, ifTrue, ifFalse);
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
  geluTanh(x: Tensor): Tensor {
    return this.#builder.apply("gelu_tanh", [x]);
  }
  erf(x: Tensor): Tensor {
    return this.#builder.apply("erf", [x]);
  }
  softplus(x: Tensor): Tensor {
    return this.#builder.apply("softplus", [x]);
  }
  /** The same values, through which no gradient passes. */
  stopGradient(x: Tensor): Tensor {
    return this.#builder.apply("stop_gradient", [x]);
  }

  /** a [..., m, k] times b [..., k, n]. The leading axes broadcast. */
  matmul(a: Tensor, b: Tensor): Tensor {
    return this.#builder.apply("matmul", [a, b]);
  }
  /** x [..., k] times the transpose of weight [n, k], as checkpoints store it, plus a bias. */
  linear(x: Tensor, weight: Tensor, bias?: Tensor): Tensor {
    const product = this.#builder.apply("linear", [x, weight]);
    return bias ? this.add(product, bias) : product;
  }

  reshape(x: Tensor, shape: Shape): Tensor {
    return this.#builder.apply("reshape", [x], { shape: [...shape] });
  }
  broadcast(x: Tensor, shape: Shape): Tensor {
    return this.#builder.apply("broadcast", [x], { shape: [...shape] });
  }
  /** Axis i of the result is axis `order[i]` of x. Default: the axes reversed. */
  transpose(x: Tensor, order: readonly number[] = [...x.shape.keys()].reverse()): Tensor {
    return this.#builder.apply("transpose", [x], { order: [...order] });
  }
  /** Positions `start` up to `end` of an axis. A range that does not lie within it is an error. */
  slice(x: Tensor, axis: number, start: number, end: Dim): Tensor {
    if (typeof end === "string" && start !== 0)
      throw new PlanrunError("graph_invalid", "a slice to a symbolic end must start at 0");
    return this.#builder.apply("slice", [x], {
      axis: axisOf(x, axis),
      start,
      length: typeof end === "string" ? end : end - start,
    });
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
  min(x: Tensor, options?: ReduceOptions): Tensor {
    return this.#reduce("min", x, options);
  }
  /** Over the last axis, as the two norms are. */
  softmax(x: Tensor): Tensor {
    return this.#builder.apply("softmax", [x]);
  }
  logSoftmax(x: Tensor): Tensor {
    return this.#builder.apply("log_softmax", [x]);
  }
  rmsNorm(x: Tensor, weight: Tensor, { epsilon = 1e-6 }: { epsilon?: number } = {}): Tensor {
    return this.#builder.apply("rms_norm", [x, weight], { epsilon });
  }
  layerNorm(x: Tensor, weight: Tensor, bias: Tensor, { epsilon = 1e-5 }: { epsilon?: number } = {}): Tensor {
    return this.#builder.apply("layer_norm", [x, weight, bias], { epsilon });
  }

  /** The mean loss of logits [..., classes] for i32 targets [...]. A row whose target is negative is left out. */
  crossEntropy(logits: Tensor, targets: Tensor): Tensor {
    return this.#builder.apply("cross_entropy", [logits, targets]);
  }

  /** Rotary embedding of x [..., positions, size]. */
  rope(x: Tensor, { base = 10_000, maxPositions, adjacent = false }: RopeOptions = {}): Tensor {
    const positions = x.shape.at(-2);
    const most = maxPositions ?? (typeof positions === "number" ? Math.max(1, positions) : 4096);
    return this.#builder.apply("rotary", [x], { base, maxPositions: most, adjacent });
  }
  /** Of queries [..., heads, m, size] over keys and values [..., KV heads, n, size]. */
  attention(queries: Tensor, keys: Tensor, values: Tensor, { scale, causal, window }: AttentionOptions = {}): Tensor {
    return this.#builder.apply("dot_attention", [queries, keys, values], { scale, causal, window });
  }

  /** Names the ops that `build` adds, for errors and reports. No kernel spans two blocks. */
  block<T>(name: string, build: () => T): T {
    const builder = this.#builder;
    const outer = builder.block;
    builder.block = outer ? `${outer}.${name}` : name;
    try {
      return build();
    } finally {
      builder.block = outer;
    }
  }

  /** The results of one branch or the other, by one bool. Both are computed. */
  if<T extends Results>(condition: Tensor, ifTrue: () => T, ifFalse: () => T): T {
    let first: Results = [];
    const traced = (): Tensor[] => {
      first = ifTrue();
      return [first].flat();
    };
    const results = this.#scopes.branch(condition, traced, () => [ifFalse() as Results].flat());
    return likeGiven(first, results);
  }

  /** Replaces the state by `body` of it while `condition` holds, at most `maxIterations` times. It costs that many. */
  while<T extends Results>(
    initial: T,
    condition: (state: T) => Tensor,
    body: (state: T) => T,
    options: { maxIterations: number },
  ): T {
    const step = (list: Tensor[]): Tensor[] => {
      const state = likeGiven<T>(initial, list);
      return [condition(state), body(state) as Results].flat();
    };
    return likeGiven(initial, this.#scopes.loop([initial as Results].flat(), step, options?.maxIterations));
  }

  #reduce(kind: "sum" | "mean" | "max" | "min", x: Tensor, options: ReduceOptions = {}): Tensor {
    if (typeof options !== "object") throw new PlanrunError("graph_invalid", `${kind} takes its axis as { axis }`);
    const { axis = -1, keepDims = false } = options;
    const axes = axis === "all" ? [...x.shape.keys()] : [axis].flat().map((given) => axisOf(x, given));
    return this.#builder.apply(kind, [x], { axes, keepDims });
  }
}

/** A list if the caller gave a list, and otherwise its one tensor. */
function likeGiven<T extends Results>(given: Results, tensors: Tensor[]): T {
  return (Array.isArray(given) ? tensors : tensors[0]) as Results as T;
}
