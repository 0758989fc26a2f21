import type { Embedder } from "../../engine/graphs/embedder.js";
import { bytesOf } from "../../graph/param.js";
import { sum } from "../../host/numbers.js";
import type { Call } from "./answer.js";
import { parseBody, sendJson, unsupported } from "./http.js";
import { embeddingSchema, itemsOf } from "./requests.js";

export async function embed(embedder: Embedder, { body: given, model, response, signal }: Call): Promise<void> {
  const { input, encoding_format, dimensions } = parseBody(embeddingSchema, given);
  const { embeddings, tokens } = await embedder.embed(itemsOf(input), { truncate: false, signal });
  const [{ length }] = embeddings;
  if ((dimensions ?? length) !== length) unsupported("dimensions", `is supported only as ${length}`);
  const data = embeddings.map((vector, index) => ({
    object: "embedding",
    index,
    embedding: encoding_format === "base64" ? Buffer.from(bytesOf(vector)).toString("base64") : Array.from(vector),
  }));
  sendJson(response, 200, {
    object: "list",
    data,
    model,
    usage: { prompt_tokens: sum(tokens), total_tokens: sum(tokens) },
  });
}
