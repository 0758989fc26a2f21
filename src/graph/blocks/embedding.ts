import type { Tensor } from "../builder.js";
import { cutWeights } from "./cuts.js";
import type { BlockKind } from "./kind.js";
import type { BlockBase, Weight } from "./parts.js";
import type { StepGraph } from "./step-graph.js";
import type { TrainingGraph } from "./training-graph.js";

export interface EmbeddingBlock extends BlockBase {
  readonly kind: "embedding";
  readonly tokens: Weight;
  readonly positions?: Weight;
  /** That of the first row of `tokens`. Default: 0. */
  readonly firstToken?: number;
  /** Multiplies a token's row. */
  readonly scale?: number;
}

function lower(model: StepGraph | TrainingGraph, block: EmbeddingBlock): Tensor {
  const { graph, tokens, positions } = model;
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

export const embedding: BlockKind<EmbeddingBlock> = {
  lower,
  lowerForTraining: lower,
  shard(block, share) {
    const cuts = share.vocabulary(block.tokens);
    return { ...cutWeights(block, cuts), firstToken: cuts.vocabulary?.spans[0][0] };
  },
};
