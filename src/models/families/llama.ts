import { decoder } from "./decoder.js";
import { DecoderConfig } from "./decoder-config.js";
import { type Family, flag } from "./family.js";

export const llama: Family = {
  modelType: "llama",
  architectures: ["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
  summary: "Grouped-query attention, optional biases",
  gguf: { architecture: "llama", claims: (config) => !config.num_experts && !config.sliding_window },
  configure(json, name) {
    const config = new DecoderConfig(json, name);
    const { attention_bias: bias, mlp_bias } = config.read({ attention_bias: flag(false), mlp_bias: flag(false) });
    const rope = config.rope();
    return decoder(config, (layer) => [layer.attention({ rope, bias }), layer.mlp(mlp_bias)], { permutedInGguf: true });
  },
};
