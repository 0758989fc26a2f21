import { kindOf } from "../../graph/blocks/index.js";
import type { HirModule } from "../../graph/blocks/model.js";
import { TrainingGraph } from "../../graph/blocks/training-graph.js";
import type { GraphData } from "../../graph/node.js";
import { PlanrunError } from "../../host/errors.js";

/** From `tokens` and `targets` [batch, sequence] to `loss` and `logits`. */
export function lowerWholeSequences({ blocks, vocabularySize }: HirModule, contextTokens: number): GraphData {
  const model = new TrainingGraph(contextTokens);
  const { graph } = model;
  const targets = graph.input("targets", ["batch", "sequence"], "i32");
  const rows = blocks.reduce((hidden, block) => {
    const { lowerForTraining } = kindOf(block);
    if (!lowerForTraining)
      throw new PlanrunError("model_unsupported", `${block.name} is a ${block.kind} block, which has no gradient`);
    graph.block = block.name;
    return lowerForTraining(model, block, hidden);
  }, model.tokens);
  const logits = graph.reshape(rows, ["batch", "sequence", vocabularySize]);
  graph.block = "loss";
  graph.output("loss", graph.apply("cross_entropy", [logits, targets]));
  graph.output("logits", logits);
  return graph.toJSON();
}
