import { loadEmbedder } from "../../engine/tasks/load.js";
import type { Pooling } from "../../models/encoder/settings.js";
import { nodeHost } from "../host.js";
import { isSilentRank } from "../mpi/launcher.js";
import { printJson } from "./terminal.js";
import { type ModelFlags, withStatus } from "./with-session.js";

interface EmbedFlags extends ModelFlags {
  readonly pooling?: Pooling;
  readonly normalize?: boolean;
  readonly json?: boolean;
}

export function embedCommand(
  plan: string,
  texts: readonly string[],
  { model, locked, pooling, normalize, json }: EmbedFlags,
): Promise<void> {
  return withStatus(async (reporting, status) => {
    const embedder = await loadEmbedder(nodeHost, plan, { model, locked, ...reporting });
    const { embeddings: vectors, ...rest } = await embedder
      .embed(texts, { pooling, normalize, signal: reporting.signal })
      .finally(() => embedder.dispose());
    if (isSilentRank()) return;
    status.clear();
    for (const index of rest.truncated)
      status.notice(`text ${index} was cut to the model's ${embedder.maxTokens} tokens`);
    const embeddings = vectors.map((vector) => Array.from(vector));
    for (const line of json
      ? [{ embeddings, ...rest, device: embedder.device, fallbacks: embedder.fallbacks }]
      : embeddings)
      printJson(line);
  });
}
