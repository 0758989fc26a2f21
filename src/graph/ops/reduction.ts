import type { GraphBuilder, Tensor } from "../builder.js";
import { sameShape } from "../dim.js";
import type { ReduceKind } from "../scalar.js";
import { demand, demandDtypes, type NoAttrs, type Op, type TensorType } from "./op.js";

function demandRows(x: TensorType): TensorType {
  demand(x.dtype === "f32" && x.shape.length > 0, "it takes f32 with at least one axis");
  return x;
}

/** Over the last axis, which stays with size 1. */
const reduce: Op<{ kind: ReduceKind | "mean" }> = {
  infer: ([x]) => ({ dtype: "f32", shape: demandRows(x).shape.with(-1, 1) }),
  access: (_, [x]) => ({ kind: "whole_row", width: x.shape[x.shape.length - 1] }),
  mixedAxis: ([x]) => x.shape.length - 1,
  body({ scalars, inputShapes: [source], read, reduce }, { kind }) {
    const total = reduce(kind === "mean" ? "sum" : kind, (flat) => read(0, flat));
    return kind === "mean" ? scalars.div(total, source[source.length - 1]) : total;
  },
};

function inferNorm([x, ...params]: readonly TensorType[]): TensorType {
  demandDtypes(params, ...params.map(() => "f32" as const));
  demand(
    params.every(({ shape }) => sameShape(shape, x.shape.slice(-1))),
    "weight and bias must match the last axis",
  );
  return demandRows(x);
}

function normalize(graph: GraphBuilder, x: Tensor, weight: Tensor, epsilon: number): Tensor {
  const meanSquare = graph.apply("reduce", [graph.mul(x, x)], { kind: "mean" });
  return graph.mul(graph.mul(x, graph.apply("rsqrt", [graph.add(meanSquare, epsilon)])), weight);
}

const rms_norm: Op<{ epsilon: number }> = {
  infer: inferNorm,
  expand: (graph, [x, weight], { epsilon }) => normalize(graph, x, weight, epsilon),
};

const layer_norm: Op<{ epsilon: number }> = {
  infer: inferNorm,
  expand(graph, [x, weight, bias], { epsilon }) {
    const scaled = normalize(graph, graph.sub(x, graph.apply("reduce", [x], { kind: "mean" })), weight, epsilon);
    return bias ? graph.add(scaled, bias) : scaled;
  },
};

const softmax: Op<NoAttrs> = {
  infer: ([x]) => demandRows(x),
  expand(graph, [x]) {
    const weights = graph.apply("exp", [graph.sub(x, graph.apply("reduce", [x], { kind: "max" }))]);
    return graph.div(weights, graph.apply("reduce", [weights], { kind: "sum" }));
  },
};

export const reductionOps = { reduce, rms_norm, layer_norm, softmax };
