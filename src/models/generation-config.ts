import { z } from "zod/v3";
import { generationSchema } from "../plan/schema.js";
import { type Json, parseWith } from "./json.js";
import type { ModelDefaults } from "./model.js";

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

/** What transformers samples among if `top_k` is absent. A null turns it off. */
const USUAL_TOP_K = 50;

/** Settings that planrun lacks, each with the value at which it does nothing. */
const UNAPPLIED: Json = {
  num_beams: 1,
  typical_p: 1,
  epsilon_cutoff: 0,
  eta_cutoff: 0,
  penalty_alpha: 0,
  no_repeat_ngram_size: 0,
  min_length: 0,
  min_new_tokens: 0,
  guidance_scale: 1,
  bad_words_ids: [],
  suppress_tokens: [],
  begin_suppress_tokens: [],
  sequence_bias: [],
};

/** As in transformers, the first of `configs` stands in for a generation_config.json that is absent. */
export function readDefaults(configs: readonly Json[], stated: Json | undefined): ModelDefaults {
  const [generation, name] = stated ? [stated, "generation_config.json"] : [configs[0], "config.json"];
  const { do_sample, max_new_tokens, stop_strings, ...sampling } = parseWith(generationConfigSchema, generation, name);
  if (do_sample && !("top_k" in generation)) sampling.top_k = USUAL_TOP_K;
  const ends = [
    parseWith(endTokensSchema, generation, name),
    ...configs.map((config) => parseWith(endTokensSchema, config, "config.json")),
  ];
  return {
    settings: { ...sampling, max_tokens: max_new_tokens, stop: stop_strings },
    samples: do_sample,
    endTokens: [...new Set(ends.flatMap(({ eos_token_id }) => eos_token_id))],
    unapplied: Object.keys(UNAPPLIED).filter(
      (key) => String(generation[key] ?? UNAPPLIED[key]) !== String(UNAPPLIED[key]),
    ),
  };
}
