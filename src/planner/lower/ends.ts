import type { EmbeddingBlock, HeadBlock } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import type { ModelGraph } from "./parts.js";

export function lowerEmbedding(model: ModelGraph, block: EmbeddingBlock, tokens: Tensor, positions: Tensor): Tensor {
  const { graph } = model;
  const rows = graph.apply("gather", [model.weight(block.tokens), tokens]);
  const scaled = block.scale === undefined ? rows : graph.mul(rows, block.scale);
  return block.positions
    ? graph.add(scaled, graph.apply("gather", [model.weight(block.positions), positions]))
    : scaled;
}

export function lowerHead(model: ModelGraph, { norm, projection, softCap }: HeadBlock, hidden: Tensor): Tensor {
  const { graph } = model;
  const logits = model.project(projection, model.norm(norm, hidden));
  return softCap === undefined ? logits : graph.mul(graph.apply("tanh", [graph.div(logits, softCap)]), softCap);
}
