import { z } from "zod/v3";
import { PlanrunError } from "../host/errors.js";
import { isRecord, quote } from "../host/text.js";
import { type Json, parseWith } from "./json.js";

const positive = z.number().positive();

/** Reads a scaling's own settings, and gives what it does to one frequency. */
type Scaling = (settings: Json, label: string) => (frequency: number) => number;

const SCALINGS = new Map<string, Scaling>([
  ["default", () => (frequency) => frequency],
  [
    "linear",
    (settings, label) => {
      const { factor } = parseWith(z.object({ factor: positive }), settings, label);
      return (frequency) => frequency / factor;
    },
  ],
  [
    // Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended.
    "llama3",
    (settings, label) => {
      const schema = z.object({
        factor: positive,
        low_freq_factor: positive,
        high_freq_factor: positive,
        original_max_position_embeddings: positive,
      });
      const {
        factor,
        low_freq_factor: low,
        high_freq_factor: high,
        original_max_position_embeddings: trained,
      } = parseWith(schema, settings, label);
      return (frequency) => {
        const turns = (trained * frequency) / (2 * Math.PI);
        const kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        return frequency * (kept + (1 - kept) / factor);
      };
    },
  ],
]);

const commonSchema = z.object({
  rope_theta: positive.default(10000),
  partial_rotary_factor: z.literal(1).optional(),
  rope_type: z.string().optional(),
  type: z.string().optional(),
});

/** Older configs have `rope_theta` and `rope_scaling` (with `type`); newer ones, `rope_parameters` (with `rope_type`). */
export function ropeFrequencies(config: Json, headSize: number): number[] {
  const key = config.rope_scaling ? "rope_scaling" : "rope_parameters";
  const label = config[key] ? `config.json, ${key}` : "config.json";
  const own = config[key] ?? {};
  if (!isRecord(own)) throw new PlanrunError("model_unsupported", `${label} must be a map, but is ${quote(own)}`);
  if (headSize % 2 !== 0)
    throw new PlanrunError("model_unsupported", `config.json: RoPE needs an even head size, not ${headSize}`);

  const theta = isRecord(config.rope_parameters) ? config.rope_parameters.rope_theta : undefined;
  const settings = {
    rope_theta: theta ?? config.rope_theta,
    partial_rotary_factor: config.partial_rotary_factor,
    ...own,
  };
  const { rope_theta, rope_type, type } = parseWith(commonSchema, settings, label);
  const name = rope_type ?? type ?? ("factor" in own ? undefined : "default");
  const scale = SCALINGS.get(name as string)?.(settings, label);
  if (!scale) {
    throw new PlanrunError(
      "model_unsupported",
      `${label}: ${name === undefined ? "the RoPE type is missing" : `the RoPE type ${quote(name)} is not supported`}`,
      {
        hint: `supported: ${[...SCALINGS.keys()].join(", ")}`,
      },
    );
  }
  // Rounded to f32 at the steps where training rounds, since an error here is multiplied by the position.
  const { fround } = Math;
  return Array.from({ length: headSize / 2 }, (_, pair) =>
    fround(scale(fround(1 / fround(rope_theta ** fround((2 * pair) / headSize))))),
  );
}
