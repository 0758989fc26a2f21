import { decoder } from "./decoder.js";
import { DecoderConfig } from "./decoder-config.js";
import type { Family } from "./family.js";
import { MISTRAL_DEFAULTS } from "./mistral.js";

const NAMES = { home: "block_sparse_moe", gate: "w1", up: "w3", down: "w2" };

export const mixtral: Family = {
  modelType: "mixtral",
  architectures: ["MixtralForCausalLM", "MixtralModel"],
  summary: "Routed experts, an optional window",
  gguf: { architecture: "llama" },
  configure(json, name) {
    const config = new DecoderConfig(json, name, { ...MISTRAL_DEFAULTS, rms_norm_eps: 1e-5, rope_theta: 1e6 });
    const attention = { rope: config.rope(), window: config.window() };
    const experts = {
      ...config.routing(8, 2),
      width: config.common.intermediate_size,
      renormalize: true,
      names: NAMES,
    };
    return decoder(config, (layer) => [layer.attention(attention), layer.experts(experts)], { permutedInGguf: true });
  },
};
