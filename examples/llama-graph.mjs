// A Llama as a hand-built graph, whose params have the names that transformers gives them.
import { Graph } from "planrun";

/** From `tokens` and `targets` [batch, sequence] to `loss` and `logits`, for a config with a tied head. */
export function llamaGraph(config) {
  const {
    hidden_size: hidden,
    num_attention_heads: heads,
    num_key_value_heads: kvHeads,
    intermediate_size: inner,
  } = config;
  const size = hidden / heads;
  const g = new Graph();
  const norm = (x, name) => g.rmsNorm(x, g.param(`model.${name}.weight`, [hidden]), { epsilon: config.rms_norm_eps });
  const project = (x, name, width) => g.linear(x, g.param(`model.${name}.weight`, [width, x.shape.at(-1)]));
  const swap = (x) => g.transpose(x, [0, 2, 1, 3]);
  const rope = (x) => g.rope(x, { base: config.rope_theta, maxPositions: config.max_position_embeddings });

  function attention(x, name) {
    const split = (part, count) =>
      swap(g.reshape(project(x, `${name}.${part}_proj`, count * size), ["batch", "sequence", count, size]));
    const mixed = g.attention(rope(split("q", heads)), rope(split("k", kvHeads)), split("v", kvHeads), {
      causal: true,
    });
    return project(g.reshape(swap(mixed), x.shape), `${name}.o_proj`, hidden);
  }

  function mlp(x, name) {
    const gated = g.mul(g.silu(project(x, `${name}.gate_proj`, inner)), project(x, `${name}.up_proj`, inner));
    return project(gated, `${name}.down_proj`, hidden);
  }

  const embedding = g.param("model.embed_tokens.weight", [config.vocab_size, hidden]);
  let x = g.gather(embedding, g.input("tokens", ["batch", "sequence"], "i32"));
  for (let layer = 0; layer < config.num_hidden_layers; layer++) {
    const name = `layers.${layer}`;
    g.block(name, () => {
      x = g.add(x, attention(norm(x, `${name}.input_layernorm`), `${name}.self_attn`));
      x = g.add(x, mlp(norm(x, `${name}.post_attention_layernorm`), `${name}.mlp`));
    });
  }
  const logits = g.linear(norm(x, "norm"), embedding);
  g.output("loss", g.crossEntropy(logits, g.input("targets", ["batch", "sequence"], "i32")));
  g.output("logits", logits);
  return g;
}
