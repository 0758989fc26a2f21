import type { GraphBuilder, Tensor } from "../builder.js";

/** The dot products of rows, which broadcast. Fusion makes this one kernel, which never stores the products. */
export function dotRows(graph: GraphBuilder, a: Tensor, b: Tensor): Tensor {
  const sums = graph.reduce("sum", graph.mul(a, b));
  return graph.reshape(sums, sums.shape.slice(0, -1));
}
