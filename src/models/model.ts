import { z } from "zod/v3";
import type { HirModule } from "../graph/blocks.js";
import type { LazyParam } from "../graph/param.js";
import { PlanrunError } from "../host/errors.js";
import type { Host, ModelFiles, ModelReference, TransferOptions } from "../host/host.js";
import { type GenerationSettings, generationSchema } from "../plan/schema.js";
import { demandSafetensors, readCheckpoint, type WeightFile } from "./checkpoint.js";
import { familyOf } from "./families/index.js";
import { type Json, parseWith, readJson } from "./json.js";
import { TOKENIZER_FILES } from "./tokenizer.js";
import { WeightCatalog } from "./weights.js";

/** What the model's generation_config.json asks for. */
export interface ModelDefaults {
  readonly settings: GenerationSettings;
  readonly samples: boolean;
  readonly endTokens: readonly number[];
}

/** A checkpoint whose config and tensor headers have been read and checked, and none of its weights. */
export interface Model {
  readonly files: ModelFiles;
  readonly graph: HirModule;
  readonly params: ReadonlyMap<string, LazyParam>;
  readonly weightFiles: readonly WeightFile[];
  readonly indexName?: string;
  readonly defaults: ModelDefaults;
}

const endTokensSchema = z.object({ eos_token_id: z.union([z.number().int(), z.array(z.number().int())]).default([]) });

const { temperature, top_k, top_p, min_p, repetition_penalty, max_tokens, stop } = generationSchema.shape;
const generationConfigSchema = z.object({
  do_sample: z.boolean().default(false),
  temperature,
  // Some checkpoints write -1 for "off".
  top_k: z.preprocess((value) => (value === -1 ? 0 : value), top_k),
  top_p,
  min_p,
  repetition_penalty,
  max_new_tokens: max_tokens,
  stop_strings: stop,
});

function readDefaults(config: Json, generation: Json): ModelDefaults {
  const name = "generation_config.json";
  const { do_sample, max_new_tokens, stop_strings, ...sampling } = parseWith(generationConfigSchema, generation, name);
  const ends = [parseWith(endTokensSchema, generation, name), parseWith(endTokensSchema, config, "config.json")];
  return {
    settings: { ...sampling, max_tokens: max_new_tokens, stop: stop_strings },
    samples: do_sample,
    endTokens: [...new Set(ends.flatMap(({ eos_token_id }) => eos_token_id))],
  };
}

export function referenceOf(model: string | ModelReference): ModelReference {
  return typeof model === "string" ? { source: model } : model;
}

export async function readModel(
  host: Host,
  model: string | ModelReference,
  base: string | undefined,
  options: TransferOptions,
): Promise<Model> {
  return modelFrom(await host.openModel(referenceOf(model), base, options));
}

/** Every file that decides what a model does, whether or not it has it. */
export function fileNamesOf({ weightFiles, indexName }: Model): string[] {
  return [
    "config.json",
    "generation_config.json",
    ...TOKENIZER_FILES,
    ...(indexName ? [indexName] : []),
    ...weightFiles.map(({ name }) => name),
  ];
}

export async function modelFrom(files: ModelFiles): Promise<Model> {
  demandSafetensors(files);
  const config = await readJson(files, "config.json");
  if (!config) throw new PlanrunError("model_not_found", `${files.label} has no config.json`);
  const build = familyOf(config).configure(config);
  const defaults = readDefaults(config, (await readJson(files, "generation_config.json")) ?? {});
  const { tensors, weightFiles, indexName } = await readCheckpoint(files);
  const weights = new WeightCatalog(tensors);
  return { files, graph: build(weights), params: weights.params, weightFiles, indexName, defaults };
}

/** What loading the model would still have to download. */
export function downloadBytes({ files, weightFiles }: Model): Promise<number> {
  return files.missingBytes([...weightFiles.map(({ name }) => name), ...TOKENIZER_FILES]);
}
