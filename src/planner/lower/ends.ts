import type { EmbeddingBlock, HeadBlock } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import type { ModelGraph } from "./parts.js";

export function lowerEmbedding(model: ModelGraph, block: EmbeddingBlock, tokens: Tensor, positions: Tensor): Tensor {
  const { graph } = model;
  const { firstToken = 0, peers } = block;
  const own = graph.apply("gather", [
    model.weight(block.tokens),
    firstToken > 0 ? graph.sub(tokens, firstToken) : tokens,
  ]);
  const rows = peers
    ? model.sum(model.masked(own, graph.unsqueeze(tokens, 1), firstToken, block.tokens.shape[0]), peers)
    : own;
  const scaled = block.scale === undefined ? rows : graph.mul(rows, block.scale);
  return block.positions
    ? graph.add(scaled, graph.apply("gather", [model.weight(block.positions), positions]))
    : scaled;
}

export function lowerHead(model: ModelGraph, { norm, projection, softCap }: HeadBlock, hidden: Tensor): Tensor {
  const { graph } = model;
  const logits = model.project(projection, model.norm(norm, hidden));
  return softCap === undefined ? logits : graph.mul(model.activate("tanh", graph.div(logits, softCap)), softCap);
}
