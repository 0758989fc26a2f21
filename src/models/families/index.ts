import { z } from "zod/v3";
import { PlanrunError } from "../../host/errors.js";
import { quote } from "../../host/text.js";
import { type Json, parseWith } from "../json.js";
import type { Family } from "./family.js";
import { gpt2 } from "./gpt2.js";
import { llama } from "./llama.js";

export const FAMILIES: readonly Family[] = [llama, gpt2];

const identitySchema = z.object({
  model_type: z.string().optional(),
  architectures: z.array(z.string()).default([]),
  quantization_config: z.object({ quant_method: z.unknown() }).optional(),
});

export function familyOf(config: Json): Family {
  const { model_type, architectures, quantization_config } = parseWith(identitySchema, config, "config.json");
  const agrees = (family: Family): boolean =>
    (model_type === undefined || model_type === family.modelType) &&
    (architectures.length === 0
      ? model_type !== undefined
      : architectures.some((name) => family.architectures.includes(name)));
  const family = FAMILIES.find(agrees);
  if (!family) {
    const named = [
      ...architectures.map(quote),
      ...(model_type === undefined ? [] : [`(model_type ${quote(model_type)})`]),
    ].join(" ");
    throw new PlanrunError(
      "model_unsupported",
      named ? `the architecture ${named} is not supported` : "config.json names no model_type or architecture",
      {
        hint: `supported: ${FAMILIES.map(({ modelType, architectures: [first] }) => `${modelType} (${first})`).join(", ")}`,
      },
    );
  }
  if (quantization_config) {
    const method =
      quantization_config.quant_method === undefined ? "" : ` (${quote(quantization_config.quant_method)})`;
    throw new PlanrunError(
      "model_unsupported",
      `config.json has a quantization_config${method}, which is not supported`,
      {
        hint: "use the float checkpoint, with weight_transformation in the plan",
      },
    );
  }
  return family;
}
