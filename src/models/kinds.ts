import { PlanrunError } from "../host/errors.js";
import type { GraphModel } from "./graph-model.js";
import type { Model } from "./model.js";

export function isGraphModel(model: Model | GraphModel): model is GraphModel {
  return "nodes" in model.graph;
}

export function demandLanguageModel(model: Model | GraphModel): Model {
  if (!isGraphModel(model)) return model;
  throw new PlanrunError(
    "model_unsupported",
    `${model.chosenFile} is a tensor graph, and this needs a language model`,
    { hint: "use planrun run, or loadGraph" },
  );
}
