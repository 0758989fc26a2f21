import { z } from "zod/v3";
import { PlanrunError } from "../../host/errors.js";
import { quote } from "../../host/text.js";
import { type Json, parseWith } from "../json.js";
import type { Family, Names } from "./family.js";
import { gemma3 } from "./gemma3.js";
import { gpt2 } from "./gpt2.js";
import { llama } from "./llama.js";
import { mistral } from "./mistral.js";
import { mixtral } from "./mixtral.js";
import { phi3 } from "./phi3.js";
import { qwen2 } from "./qwen2.js";
import { qwen3 } from "./qwen3.js";
import { qwen35 } from "./qwen3-5.js";
import { qwen3Moe } from "./qwen3-moe.js";

/** Of families that share a GGUF architecture, the first that claims a file has it. */
export const FAMILIES: readonly Family[] = [
  llama,
  mistral,
  mixtral,
  qwen2,
  qwen3,
  qwen3Moe,
  qwen35,
  gemma3,
  phi3,
  gpt2,
];

const quantization = z.object({ quant_method: z.unknown() }).optional();
const identitySchema = z.object({
  model_type: z.string().optional(),
  architectures: z.array(z.string()).default([]),
  quantization_config: quantization,
  // MLX's name for it.
  quantization,
  text_config: z.record(z.unknown()).default({}),
  tie_word_embeddings: z.boolean().optional(),
});

/** The family of a config.json, and the config of its text model, which for a multimodal one is a part of it. */
export function familyOf(config: Json): { family: Family; text: Json } {
  const { model_type, architectures, text_config, tie_word_embeddings, ...packing } = parseWith(
    identitySchema,
    config,
    "config.json",
  );
  const isType = (names?: Names): boolean => names !== undefined && model_type === names.modelType;
  const isClass = (names?: Names): boolean => architectures.some((name) => names?.architectures.includes(name));
  const family = FAMILIES.find((own) => {
    const [byType, byClass] = [isType(own) || isType(own.within), isClass(own) || isClass(own.within)];
    return (byType || byClass) && (byType || model_type === undefined) && (byClass || architectures.length === 0);
  });
  if (!family) {
    const named = [
      ...architectures.map(quote),
      ...(model_type === undefined ? [] : [`(model_type ${quote(model_type)})`]),
    ].join(" ");
    throw new PlanrunError(
      "model_unsupported",
      named ? `the architecture ${named} is not supported` : "config.json names no model_type or architecture",
      {
        hint: `supported: ${FAMILIES.map(({ modelType }) => modelType).join(", ")}, and for embeddings, bert`,
      },
    );
  }
  const stated =
    packing.quantization_config ??
    packing.quantization ??
    parseWith(identitySchema, text_config, "config.json, text_config").quantization_config;
  if (stated) {
    const method = stated.quant_method === undefined ? "" : ` (${quote(stated.quant_method)})`;
    throw new PlanrunError(
      "model_unsupported",
      `config.json has a quantization_config${method}, which is not supported`,
      {
        hint: "use a GGUF file, or the float checkpoint with weight_transformation in the plan",
      },
    );
  }
  const isWithin = model_type === undefined ? isClass(family.within) : isType(family.within);
  return {
    family,
    text: isWithin ? { ...text_config, ...(tie_word_embeddings === undefined ? {} : { tie_word_embeddings }) } : config,
  };
}
