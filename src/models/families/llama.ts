import { z } from "zod/v3";
import type { Block, Norm } from "../../graph/blocks.js";
import { parseWith } from "../json.js";
import { ropeFrequencies } from "../rope.js";
import type { Extent } from "../weights.js";
import { activation, type Family, optionalSize, size } from "./family.js";

const configSchema = z
  .object({
    vocab_size: size(32000),
    hidden_size: size(4096),
    intermediate_size: size(11008),
    num_hidden_layers: size(32),
    num_attention_heads: size(32),
    num_key_value_heads: optionalSize,
    head_dim: z.number().int().min(1).max(1024).optional(),
    max_position_embeddings: size(2048),
    hidden_act: activation("silu"),
    rms_norm_eps: z.number().min(0).max(1).default(1e-6),
    attention_bias: z.boolean().default(false),
    mlp_bias: z.boolean().default(false),
    tie_word_embeddings: z.boolean().default(false),
  })
  .refine((config) => config.num_attention_heads % (config.num_key_value_heads ?? 1) === 0, {
    path: ["num_key_value_heads"],
    message: "must divide num_attention_heads",
  });

export const llama: Family = {
  modelType: "llama",
  architectures: ["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
  configure(json) {
    const config = parseWith(configSchema, json, "config.json");
    const heads = config.num_attention_heads;
    const kvHeads = config.num_key_value_heads ?? heads;
    const headSize = config.head_dim ?? Math.floor(config.hidden_size / heads);
    const frequencies = ropeFrequencies(json, headSize);
    const hidden: Extent = ["hidden", config.hidden_size];
    const queries: Extent = ["heads", heads * headSize];
    const keys: Extent = ["kv_heads", kvHeads * headSize];
    const mlp: Extent = ["mlp", config.intermediate_size];
    const vocabulary: Extent = ["vocabulary", config.vocab_size];

    return (weights) => {
      const root = weights.prefixInUse("model.");
      const norm = (name: string): Norm => ({
        kind: "rms_norm",
        epsilon: config.rms_norm_eps,
        weight: weights.take(`${name}.weight`, [hidden]),
      });
      const [tokens, head] = weights.embeddingAndHead(
        `${root}embed_tokens.weight`,
        "lm_head.weight",
        [vocabulary, hidden],
        config.tie_word_embeddings,
      );
      const blocks: Block[] = [{ kind: "embedding", name: "embedding", tokens }];
      for (let layer = 0; layer < config.num_hidden_layers; layer++) {
        const at = `${root}layers.${layer}`;
        blocks.push({
          kind: "attention",
          name: `layers.${layer}.attention`,
          layer,
          norm: norm(`${at}.input_layernorm`),
          query: weights.projection(`${at}.self_attn.q_proj`, queries, hidden, config.attention_bias),
          key: weights.projection(`${at}.self_attn.k_proj`, keys, hidden, config.attention_bias),
          value: weights.projection(`${at}.self_attn.v_proj`, keys, hidden, config.attention_bias),
          output: weights.projection(`${at}.self_attn.o_proj`, hidden, queries, config.attention_bias),
          heads,
          scale: headSize ** -0.5,
          ropeFrequencies: frequencies,
          state: { kind: "kv", heads: kvHeads, headSize },
        });
        blocks.push({
          kind: "mlp",
          name: `layers.${layer}.mlp`,
          layer,
          norm: norm(`${at}.post_attention_layernorm`),
          activation: config.hidden_act,
          gate: weights.projection(`${at}.mlp.gate_proj`, mlp, hidden, config.mlp_bias),
          up: weights.projection(`${at}.mlp.up_proj`, mlp, hidden, config.mlp_bias),
          down: weights.projection(`${at}.mlp.down_proj`, hidden, mlp, config.mlp_bias),
        });
      }
      blocks.push({ kind: "head", name: "head", norm: norm(`${root}norm`), projection: { weight: head } });
      return { stage: "hir", blocks, vocabularySize: config.vocab_size, contextTokens: config.max_position_embeddings };
    };
  },
};
