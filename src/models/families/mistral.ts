import { decoder } from "./decoder.js";
import { DecoderConfig } from "./decoder-config.js";
import type { Family } from "./family.js";

export const MISTRAL_DEFAULTS = { intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072 };

export const mistral: Family = {
  modelType: "mistral",
  architectures: ["MistralForCausalLM", "MistralModel"],
  summary: "A sliding window",
  gguf: { architecture: "llama", claims: (config) => !config.num_experts },
  configure(json, name) {
    const config = new DecoderConfig(json, name, { ...MISTRAL_DEFAULTS, sliding_window: 4096 });
    const [rope, window, slides] = [config.rope(), config.window(), config.layerType("sliding_attention", () => true)];
    return decoder(
      config,
      (layer) => [layer.attention({ rope, window: slides(layer.index) ? window : undefined }), layer.mlp()],
      { permutedInGguf: true },
    );
  },
};
