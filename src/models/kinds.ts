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
    `${model.chosenFile ?? model.files.label} is a tensor graph or an encoder, and this needs a language model`,
    { hint: "use planrun run or planrun embed; or loadGraph or loadEmbedder" },
  );
}

export function demandGraphModel(model: Model | GraphModel): GraphModel {
  if (isGraphModel(model)) return model;
  throw new PlanrunError(
    "model_unsupported",
    `${model.files.label} is a language model, and this needs a tensor graph`,
    {
      hint: "use planrun generate, or loadModel",
    },
  );
}
