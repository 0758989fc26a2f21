import { closeSync, openSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { planrunJson } from "../support/cli.js";
import { CPU, REFERENCE } from "../support/devices.js";
import { planFile, scratchFolder } from "../support/models.js";
import { relativeError, seededRandom } from "../support/numbers.js";

const [LAYERS, HIDDEN, MLP, VOCABULARY] = [14, 2048, 11008, 4001];

/** An f32 Llama of 4.4 GiB. Each tensor repeats a pool of random values from its own offset. */
function writeLargeModel() {
  const folder = scratchFolder();
  const square = [HIDDEN, HIDDEN];
  const inLayer = {
    input_layernorm: [HIDDEN],
    post_attention_layernorm: [HIDDEN],
    "mlp.gate_proj": [MLP, HIDDEN],
    "mlp.up_proj": [MLP, HIDDEN],
    "mlp.down_proj": [HIDDEN, MLP],
  };
  for (const name of "qkvo") inLayer[`self_attn.${name}_proj`] = square;
  const shapes = [
    ["embed_tokens", [VOCABULARY, HIDDEN]],
    ["norm", [HIDDEN]],
  ];
  for (let layer = 0; layer < LAYERS; layer++)
    shapes.push(...Object.entries(inLayer).map(([name, shape]) => [`layers.${layer}.${name}`, shape]));

  let end = 0;
  const entries = shapes.map(([name, shape]) => {
    const start = end;
    end += 4 * shape.reduce((a, b) => a * b);
    return [`model.${name}.weight`, { dtype: "F32", shape, data_offsets: [start, end] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const file = openSync(join(folder, "model.safetensors"), "w");
  writeSync(file, Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer), header]));
  const random = seededRandom(1);
  const pool = random.floats(4_000_037, 0.04);
  for (const [
    ,
    {
      shape,
      data_offsets: [from, to],
    },
  ] of entries) {
    const source = shape.length === 1 ? pool.slice(0, 2 * HIDDEN).map((value) => 1 + 5 * value) : pool;
    for (let left = (to - from) / 4; left > 0; )
      left -= writeSync(file, source.subarray(random.integer(0, 1000)).subarray(0, left)) / 4;
  }
  closeSync(file);
  const config = {
    model_type: "llama",
    num_hidden_layers: LAYERS,
    hidden_size: HIDDEN,
    intermediate_size: MLP,
    num_attention_heads: 16,
    vocab_size: VOCABULARY,
    tie_word_embeddings: true,
  };
  writeFileSync(join(folder, "config.json"), JSON.stringify(config));
  return folder;
}

it("a model with more than 4 GiB of weights runs on cpu, and equals the reference", async () => {
  const model = writeLargeModel();
  const run = (device) =>
    planrunJson([
      "generate",
      planFile({ model, device, limits: { context_tokens: 64 } }),
      "--tokens",
      "5,900,4000",
      "--max-tokens",
      "2",
      "--logits",
    ]);
  const [actual, expected] = [await run(CPU), await run(REFERENCE)];
  expect(actual.stats.device_weight_peak_bytes).toBeGreaterThan(2 ** 32);
  expect(relativeError(actual.logits, expected.logits)).toBeLessThan(1e-3);
  expect(actual.tokens).toEqual(expected.tokens);
  console.log(actual.stats);
});
