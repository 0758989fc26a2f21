import { z } from "zod/v3";
import { messageOf, PlanrunError } from "../../host/errors.js";
import type { ModelFiles } from "../../host/host.js";
import { parseJsonFile, quote } from "../../host/text.js";
import { type Json, parseWith, readJson } from "../json.js";
import { TOKENIZER_FILES } from "../text/read-tokenizer.js";

/** How sentence-transformers turns an encoder's hidden states into one vector. */

export const POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"] as const;
export type Pooling = (typeof POOLINGS)[number];

export interface EncoderSettings {
  /** Several are set side by side. */
  readonly pooling: readonly Pooling[];
  /** Its authors say how to pool it, and so that it is meant to embed. */
  readonly statesPooling: boolean;
  readonly normalize: boolean;
  readonly maxTokens: number;
  readonly lowerCase: boolean;
}

const POOLING_FILE = "1_Pooling/config.json";

export const ENCODER_FILES = [
  "config.json",
  ...TOKENIZER_FILES,
  "modules.json",
  POOLING_FILE,
  "sentence_bert_config.json",
  "config_sentence_transformers.json",
];

/** The older spelling has a flag for each. */
const FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "lasttoken"];

const optionalLength = z.number().min(2).optional();
const modulesSchema = z.object({ modules: z.array(z.object({ type: z.string(), path: z.string().default("") })) });

function unsupported(what: string): never {
  throw new PlanrunError("model_unsupported", `${what} is not supported`);
}

function poolingOf(config: Json): Pooling[] {
  const mode = z.enum(POOLINGS);
  const { pooling_mode } = parseWith(
    z.object({ pooling_mode: z.union([mode, z.array(mode).min(1)]).optional() }),
    config,
    POOLING_FILE,
  );
  if (config.pooling_mode_weightedmean_tokens) unsupported("weighted mean pooling");
  const flagged = POOLINGS.filter((_, index) => config[`pooling_mode_${FLAGS[index]}`]);
  return pooling_mode ? [pooling_mode].flat() : flagged.length > 0 ? flagged : ["mean"];
}

/** The last part of each module's class name, or nothing if the model lists none. */
async function moduleKinds(files: ModelFiles): Promise<string[] | undefined> {
  const bytes = await files.read("modules.json");
  if (!bytes) return undefined;
  let modules: unknown;
  try {
    modules = parseJsonFile(bytes);
  } catch (error) {
    throw new PlanrunError("model_corrupt", `modules.json is not valid JSON: ${messageOf(error)}`);
  }
  return parseWith(modulesSchema, { modules }, "modules.json").modules.map(({ type, path }) => {
    const kind = type.slice(type.lastIndexOf(".") + 1);
    const isKnown = kind === "Normalize" || path === { Transformer: "", Pooling: POOLING_FILE.split("/")[0] }[kind];
    return isKnown ? kind : unsupported(`the module ${quote(type)} in ${quote(path)}`);
  });
}

/** A model that states no modules gets the mean, at length 1. */
export async function readEncoderSettings(files: ModelFiles): Promise<EncoderSettings> {
  const read = async <Shape extends z.ZodRawShape>(name: string, shape: Shape) =>
    parseWith(z.object(shape), (await readJson(files, name)) ?? {}, name);
  const { max_seq_length, do_lower_case } = await read("sentence_bert_config.json", {
    max_seq_length: optionalLength,
    do_lower_case: z.boolean().default(false),
  });
  const { model_max_length } = await read("tokenizer_config.json", { model_max_length: optionalLength });
  const { max_position_embeddings = 512 } = await read("config.json", { max_position_embeddings: optionalLength });
  const { default_prompt_name } = await read("config_sentence_transformers.json", {
    default_prompt_name: z.string().optional(),
  });
  if (default_prompt_name) unsupported("a default prompt");
  const [kinds, pooling] = [await moduleKinds(files), await readJson(files, POOLING_FILE)];
  if (kinds?.includes("Pooling") && !pooling)
    throw new PlanrunError("model_not_found", `${files.label} lacks ${POOLING_FILE}, which modules.json lists`);
  return {
    pooling: poolingOf(pooling ?? {}),
    statesPooling: pooling !== undefined,
    normalize: kinds?.includes("Normalize") ?? true,
    maxTokens: Math.min(max_seq_length ?? model_max_length ?? max_position_embeddings, max_position_embeddings),
    lowerCase: do_lower_case,
  };
}
