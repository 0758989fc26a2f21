import type { Tensor } from "../builder.js";
import { cutWeights } from "./cuts.js";
import type { BlockKind } from "./kind.js";
import type { ModelGraph } from "./model-graph.js";
import type { Activation, Projection, ResidualBlock } from "./parts.js";

/** down(activation(gate) * up), or without a gate, down(activation(up)) */
export interface MlpBlock extends ResidualBlock {
  readonly kind: "mlp";
  readonly activation: Activation;
  readonly gate?: Projection;
  readonly up: Projection;
  readonly down: Projection;
}

function lower(model: ModelGraph, block: MlpBlock, hidden: Tensor): Tensor {
  const { activation, gate, up, down } = block;
  return model.residual(block, hidden, (x) => {
    const activated = model.activate(activation, model.project(gate ?? up, x));
    return model.project(down, gate ? model.graph.mul(activated, model.project(up, x)) : activated);
  });
}

export const mlp: BlockKind<MlpBlock> = {
  lower,
  lowerForTraining: lower,
  shard: (block, share) => cutWeights({ ...block, down: share.summed(block.down) }, share.width(block.down.weight)),
};
