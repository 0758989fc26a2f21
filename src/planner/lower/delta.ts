import type { DeltaBlock } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import { roundUp } from "../../graph/format.js";
import type { StepGraph } from "./step.js";

export function lowerDelta(step: StepGraph, block: DeltaBlock, x: Tensor): Tensor {
  const { graph, slots, positions } = step;
  const { name, keyHeads, tiled } = block;
  const { heads, keySize, valueSize } = block.state;
  const { rollback = 0 } = step.options;
  const [channels, taps] = block.convolution.shape;

  const projected = step.project(block.mixed, x);
  const stored = step.finite(step.weight(block.rate));
  const rate = block.rateIsLogarithm ? graph.apply("neg", [graph.apply("exp", [stored])]) : stored;
  const decay = graph.apply("exp", [graph.mul(rate, step.activate("softplus", step.project(block.step, x)))]);
  const strength = step.activate("sigmoid", step.project(block.strength, x));
  const gate = graph.reshape(step.project(block.gate, x), ["rows", heads, valueSize]);

  const inputs = step.state(`${name}.inputs`, [taps + rollback, channels]);
  const mixed = graph.apply("silu_convolution", [inputs, projected, step.weight(block.convolution), slots, positions]);
  const memory = step.state(`${name}.memory`, [heads, valueSize, roundUp(keySize, 4)], "f32", 1 + rollback);
  const recalled = graph.apply("gated_delta", [memory, mixed, decay, strength, slots, positions], {
    keyHeads,
    keySize,
    tiled,
    versions: 1 + rollback,
  });
  const gated = graph.mul(step.norm(block.outputNorm, recalled), graph.apply("silu", [gate]));
  return step.project(block.output, graph.reshape(gated, ["rows", heads * valueSize]));
}
