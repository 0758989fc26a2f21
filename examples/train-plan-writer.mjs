// Trains a tiny Llama to write plans, with planrun alone, and saves it as a checkpoint that transformers loads.
//
//   node examples/train-plan-writer.mjs [FOLDER] [STEPS]
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { ExecutionPlan, loadGraph } from "planrun";
import { stringify } from "yaml";
import { runnablePlan } from "../tests/support/random-plan.mjs";
import { learnTokenizer } from "./byte-pairs.mjs";
import { llamaGraph } from "./llama-graph.mjs";

const [folder = "examples/plan-writer", steps = 4000] = process.argv.slice(2);
const [BATCH, PEAK_RATE, END] = [12, 4e-3, "<|end|>"];
const config = {
  architectures: ["LlamaForCausalLM"],
  model_type: "llama",
  dtype: "float32",
  vocab_size: 512,
  hidden_size: 96,
  intermediate_size: 192,
  num_hidden_layers: 3,
  num_attention_heads: 3,
  num_key_value_heads: 1,
  max_position_embeddings: 128,
  rope_theta: 10_000,
  rms_norm_eps: 1e-5,
  tie_word_embeddings: true,
  bos_token_id: null,
  eos_token_id: 0,
};
const sequence = config.max_position_embeddings;

const devices = [
  { backend: "webgpu", device: "gpu:0" },
  { backend: "webgpu", device: "software:0" },
  { backend: "cpu", device: "cpu:0" },
  { backend: "auto", device: "fastest" },
];
let seed = 1;
function random() {
  seed = (seed * 48271) % 2147483647;
  return seed / 2147483647;
}

// The generator sets most keys. Real plans set few, and fit the context.
const thinned = (plan) => Object.fromEntries(Object.entries(plan).filter((_, index) => index < 2 || random() < 0.35));
const texts = fc
  .sample(runnablePlan(devices), { seed: 1, numRuns: Math.max(500, 2 * BATCH * steps), unbiased: true })
  .map((plan) => stringify(thinned(plan), { aliasDuplicateObjects: false }));
const tokenizer = learnTokenizer(texts.slice(0, 2000), config.vocab_size, END);
const examples = texts.map((text) => [...tokenizer.encode(text), 0]).filter(({ length }) => length <= sequence);

/** A plan in each row. The padding has the target -1, which the loss leaves out. */
function batchAt(step) {
  const [tokens, targets] = [new Int32Array(BATCH * sequence), new Int32Array(BATCH * sequence).fill(-1)];
  for (let row = 0; row < BATCH; row++) {
    const example = examples[(step * BATCH + row) % examples.length];
    tokens.set(example, row * sequence);
    targets.set(example.slice(1), row * sequence);
  }
  return { tokens: { shape: [BATCH, sequence], data: tokens }, targets: { shape: [BATCH, sequence], data: targets } };
}

const graph = llamaGraph(config);
const shapes = Object.entries(graph.toJSON().params).map(([name, { shape }]) => [name, shape]);
const noise = () => 0.1 * (random() - 0.5);
const initial = ([rows, columns]) =>
  columns ? Float32Array.from({ length: rows * columns }, noise) : new Float32Array(rows).fill(1);
const noDecay = shapes.flatMap(([name, shape]) => (shape.length === 1 ? name : []));

const plan = {
  schema_version: 4,
  device: devices[0],
  fallback: [devices[2]],
  limits: { dims: { batch: BATCH, sequence } },
};
const session = await loadGraph(ExecutionPlan.parse(JSON.stringify(plan)), {
  model: graph,
  params: Object.fromEntries(shapes.map(([name, shape]) => [name, initial(shape)])),
  training: {
    optimizer: { kind: "adamw", learningRate: PEAK_RATE, beta2: 0.95, weightDecay: 0.1, noDecay, clipNorm: 1 },
  },
});
const started = performance.now();
for (let step = 0; step < steps; step++) {
  const learningRate = PEAK_RATE * Math.min((step + 1) / 50, 1 - step / steps);
  const { loss } = await session.trainStep(batchAt(step), { learningRate });
  if (step % 50 === 0 || step === steps - 1)
    console.log(`step ${step}: loss ${loss.toFixed(3)}, ${((performance.now() - started) / 1000).toFixed(1)} s`);
}

mkdirSync(folder, { recursive: true });
await session.save(join(folder, "model.safetensors"));
await session.dispose();
const files = {
  "config.json": config,
  "generation_config.json": { do_sample: true, temperature: 1, top_k: 0, eos_token_id: 0 },
  "tokenizer.json": tokenizer.json,
  "tokenizer_config.json": { tokenizer_class: "PreTrainedTokenizerFast", eos_token: END },
};
for (const [name, content] of Object.entries(files))
  writeFileSync(join(folder, name), `${JSON.stringify(content, null, name === "tokenizer.json" ? 0 : 2)}\n`);
console.log(`saved in ${folder}, after ${steps * BATCH} of ${examples.length} plans`);
