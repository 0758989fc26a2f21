import type { Tensor } from "../builder.js";
import { cutWeights } from "./cuts.js";
import type { BlockKind } from "./kind.js";
import type { ModelGraph } from "./model-graph.js";
import type { BlockBase, Norm, Projection } from "./parts.js";

export interface HeadBlock extends BlockBase {
  readonly kind: "head";
  readonly norm: Norm;
  readonly projection: Projection;
  /** Logits become softCap * tanh(logit / softCap). */
  readonly softCap?: number;
}

function logitsOf(model: ModelGraph, { norm, projection, softCap }: HeadBlock, hidden: Tensor): Tensor {
  const { graph } = model;
  const logits = model.project(projection, model.norm(norm, hidden));
  return softCap === undefined ? logits : graph.mul(model.activate("tanh", graph.div(logits, softCap)), softCap);
}

export const head: BlockKind<HeadBlock> = {
  lower(step, block, hidden) {
    const wanted = step.graph.input("output_rows", ["outputs"], "i32");
    return logitsOf(step, block, step.graph.apply("gather", [hidden, wanted]));
  },
  lowerForTraining: logitsOf,
  shard: (block, share) => cutWeights(block, share.vocabulary(block.projection.weight)),
};
