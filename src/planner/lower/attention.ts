import type { AttentionBlock, Norm, Projection, Rotary } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import { roundUp } from "../../graph/format.js";
import { cacheCapacity } from "../retention.js";
import type { StepGraph } from "./step.js";

function anglesOf(step: StepGraph, { frequencies, amplitude, long }: Rotary): Tensor {
  const { graph, positions } = step;
  const { contextTokens } = step.options;
  const after = long && long.after < contextTokens ? long.after : 0;
  const recipe = { kind: "rope", frequencies, amplitude, ...(after > 0 ? { long } : {}) } as const;
  const key = JSON.stringify(recipe);
  const table = step.once(`table ${key}`, () =>
    graph.leaf(
      { kind: "table", name: `${graph.block}.rope`, recipe },
      [after + contextTokens, 2 * frequencies.values.length],
      "f32",
    ),
  );
  if (after === 0) return graph.apply("gather", [table, positions]);

  // Looked up once a step, in a block of its own: the kernel of Q, K and V has no binding to spare for `lengths`.
  return step.once(`angles ${key}`, () => {
    const { block } = graph;
    graph.block = "rope";
    const isLong = graph.apply(
      "less",
      graph.operands(
        after,
        step.once("lengths", () => graph.input("lengths", ["rows"], "i32")),
      ),
    );
    const angles = graph.apply("gather", [
      table,
      graph.apply("where", [isLong, graph.add(positions, after), positions]),
    ]);
    graph.block = block;
    return angles;
  });
}

export function lowerAttention(step: StepGraph, block: AttentionBlock, x: Tensor): Tensor {
  const { graph } = step;
  const { contextTokens, kvFormat } = step.options;
  const { name, rotary, gate } = block;
  const { heads: kvHeads, headSize, window } = block.state;
  const split = (projection: Projection, heads: number): Tensor =>
    graph.reshape(step.project(projection, x), ["rows", heads, headSize]);
  const rotated = (projection: Projection, heads: number, norm: Norm | undefined): Tensor => {
    const normed = step.norm(norm, split(projection, heads));
    return rotary ? graph.apply("rope", [normed, anglesOf(step, rotary)], { adjacent: rotary.adjacent }) : normed;
  };
  const cached = (use: string, heads: Tensor): Tensor => {
    // Each type of cache holds a NaN for a value that is out of its range.
    const stored =
      kvFormat === "q8" ? graph.apply("pack_bytes", [heads]) : kvFormat === "f32" ? step.finite(heads) : heads;
    const width = roundUp(stored.shape[2] as number, kvFormat === "f16" ? 2 : 1);
    return step.remember(
      `${name}.${use}`,
      [cacheCapacity(block, step.options), kvHeads, width],
      kvFormat === "q8" ? "i32" : kvFormat,
      stored,
    );
  };

  const queries = rotated(block.query, block.heads, block.queryNorm);
  const keys = cached("keys", rotated(block.key, kvHeads, block.keyNorm));
  const values = cached("values", split(block.value, kvHeads));
  const attrs = { scale: block.scale, ...(window !== undefined && window < contextTokens ? { window } : {}) };
  const attended = graph.apply("attention", [queries, keys, values, step.rowTable], attrs);
  const mixed = graph.reshape(attended, ["rows", block.heads * headSize]);
  return step.project(block.output, gate ? graph.mul(mixed, step.activate("sigmoid", step.project(gate, x))) : mixed);
}
