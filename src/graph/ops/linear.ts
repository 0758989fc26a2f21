import type { Tensor } from "../builder.js";
import { broadcastShapes } from "./elementwise.js";
import { demand, demandDtypes, type NoAttrs, type Op } from "./op.js";

/** x [..., depth] times the transpose of weight [width, depth], so that both run along memory. */
const linear: Op<NoAttrs> = {
  kernel: "linear",
  infer(inputs) {
    demandDtypes(inputs, "f32", "f32");
    const [x, weight] = inputs;
    demand(x.shape.length > 0 && weight.shape.length === 2, "it takes rows and a matrix");
    demand(x.shape.at(-1) === weight.shape[1], `the depths ${x.shape.at(-1)} and ${weight.shape[1]} differ`);
    return { dtype: "f32", shape: x.shape.with(-1, weight.shape[0]) };
  },
  mixedAxis: ([x]) => x.shape.length - 1,
};

/** a [..., m, k] times b [..., k, n]. A vector may stand for `a` if b is a matrix. */
const matmul: Op<NoAttrs> = {
  infer(inputs) {
    demandDtypes(inputs, "f32", "f32");
    const [{ shape: a }, { shape: b }] = inputs;
    demand(b.length >= 2 && a.length >= (b.length === 2 ? 1 : 2), "it takes matrices");
    demand(a.at(-1) === b.at(-2), `the inner sizes ${a.at(-1)} and ${b.at(-2)} differ`);
    return {
      dtype: "f32",
      shape: [...broadcastShapes([a.slice(0, -2), b.slice(0, -2)]), ...a.slice(-2, -1), ...b.slice(-1)],
    };
  },
  expand(graph, [a, b]) {
    const axes = [...b.shape.keys()];
    const rows = graph.apply("transpose", [b], { order: [...axes.slice(0, -2), ...axes.slice(-2).reverse()] });
    if (b.shape.length === 2) return graph.apply("linear", [a, rows]);
    // Fusion makes this one kernel, which never stores the products.
    const widened = (x: Tensor, axis: number): Tensor => graph.reshape(x, x.shape.toSpliced(axis, 0, 1));
    const sums = graph.apply("reduce", [graph.mul(widened(a, -1), widened(rows, -2))], { kind: "sum" });
    return graph.reshape(sums, sums.shape.slice(0, -1));
  },
};

export const linearOps = { linear, matmul };
