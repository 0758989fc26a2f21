import { PlanrunError } from "../host/errors.js";
import type { ModelFiles } from "../host/host.js";
import { readGgufCheckpoint } from "./gguf/files.js";
import { ggufCatalogOf } from "./gguf/model.js";
import { locateWeights } from "./locate.js";
import type { Model } from "./model.js";
import { catalogOf, readNamed } from "./safetensors-model.js";

/** A model with the predictor of another checkpoint, which needs no config of its own. */
export async function withPredictorFrom(model: Model, given: ModelFiles): Promise<Model> {
  const files = model.gate?.around(given) ?? given;
  const { name, format } = await locateWeights(files);
  const checkpoint = format === "gguf" ? await readGgufCheckpoint(files, name) : await readNamed(files, name);
  if (!checkpoint) throw new PlanrunError("model_not_found", `${files.label} has no file ${name}`);
  const heads = format === "gguf" ? ggufCatalogOf(checkpoint) : catalogOf(checkpoint);
  const predictorSource = { files, params: heads.params, weightFiles: checkpoint.weightFiles, otherFiles: [] };
  return { ...model, ...model.withPredictor(heads), predictorSource };
}
