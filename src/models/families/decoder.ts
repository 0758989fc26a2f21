import type { Block, HirModule } from "../../graph/blocks.js";
import type { Extent, WeightCatalog } from "../weights.js";
import type { DecoderConfig } from "./decoder-config.js";
import { Layer, type LayerStyle, rmsNorm } from "./layer.js";

export interface DecoderStyle extends LayerStyle {
  readonly embeddingScale?: number;
  readonly softCap?: number;
}

/** An embedding, the blocks that `blocksOf` gives for each layer, and a head. */
export function decoder(
  config: DecoderConfig,
  blocksOf: (layer: Layer) => Block[],
  style: DecoderStyle = {},
): (weights: WeightCatalog) => HirModule {
  const { vocab_size, hidden_size, num_hidden_layers, tie_word_embeddings, max_position_embeddings } = config.common;
  const hidden: Extent = ["hidden", hidden_size];
  return (weights) => {
    const root = weights.prefixInUse("model.language_model.", "language_model.model.", "language_model.", "model.");
    const [embedding, norm, head] = weights.isGguf
      ? ["token_embd", "output_norm", "output"]
      : [`${root}embed_tokens`, `${root}norm`, root === "language_model.model." ? "language_model.lm_head" : "lm_head"];
    const [tokens, weight] = weights.embeddingAndHead(
      `${embedding}.weight`,
      `${head}.weight`,
      [["vocabulary", vocab_size], hidden],
      tie_word_embeddings,
    );
    const blocks: Block[] = [{ kind: "embedding", name: "embedding", tokens, scale: style.embeddingScale }];
    let contextTokens = max_position_embeddings;
    for (let index = 0; index < num_hidden_layers; index++) {
      const layer = new Layer(config, weights, style, root, index);
      blocks.push(...blocksOf(layer));
      contextTokens = Math.max(contextTokens, layer.contextTokens);
    }
    blocks.push({
      kind: "head",
      name: "head",
      norm: rmsNorm(config, weights, norm, hidden, style.zeroCentred),
      projection: { weight },
      softCap: style.softCap,
    });
    return { stage: "hir", blocks, vocabularySize: vocab_size, contextTokens };
  };
}
