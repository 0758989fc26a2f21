// Streamed layers against their transfer and compute times, and a warm expert cache against resident experts.
//
//   node bench/residency.mjs [ROUNDS] [layers|experts]
import { existsSync, openSync, readdirSync, readSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { ExecutionPlan, loadModel, validatePlan } from "../dist/bin/library.js";
import { median, syntheticPrompt } from "../dist/engine/measure.js";
import { writeCheckpoint } from "../tests/support/checkpoints.mjs";
import { benchModel } from "./models.mjs";

const [rounds = 5, part] = process.argv.slice(2);
const ROUNDS = Number(rounds);
const MIB = 2 ** 20;
const here = (path) => fileURLToPath(new URL(path, import.meta.url));
// Room for one build's files alone, since the baseline reads all that are there.
const prepared = { directory: here("models/prepared"), max_bytes: "800 MiB" };
const planOf = (threads, keys) =>
  ExecutionPlan.parse(
    JSON.stringify({
      schema_version: 4,
      device: { backend: "cpu", device: "cpu:0" },
      limits: { threads, context_tokens: 256 },
      ...keys,
    }),
  );

/** Milliseconds and bytes for each decoded token. */
async function decode(session, tokens = 9) {
  const { stats } = await session.generate(syntheticPrompt(4, 1000), {
    maxTokens: tokens,
    temperature: 0,
    ignoreEos: true,
    reuse: "none",
  }).result;
  return { time: 1000 / stats.decode_tokens_per_second, bytes: (stats.residency?.bytes_to_device ?? 0) / tokens };
}

/** Each measure in turn, round after round, so that all meet the same noise. The first round warms up. */
async function medians(measures) {
  const rounds = [];
  for (let round = 0; round <= ROUNDS; round++) {
    rounds.push([]);
    for (const measure of measures) rounds[round].push(await measure());
  }
  return measures.map((_, column) => median(rounds.slice(1).map((round) => round[column])));
}

/** The time to move these bytes with nothing else running: from distinct sources, into a window of two layers. */
function transferOf(bytes, layerBytes, move) {
  // Memory that starts at a page's border, as the engine's does. Some processors read a file into any other at a third of the speed.
  const pages = { initial: layerBytes / 2 ** 16 };
  const window = [0, 1].map(() => new Uint8Array(new WebAssembly.Memory(pages).buffer).fill(1));
  return () => {
    const started = performance.now();
    for (let layer = 0, left = bytes; left > 0; layer++) left -= move(window[layer % 2], layer);
    return performance.now() - started;
  };
}

async function streamedLayers() {
  const model = await benchModel("1B-Q4_K_M");
  const disk = (bytes) => ({
    mode: "dense_disk_stream",
    device_budget_bytes: bytes,
    host_budget_bytes: 0,
    host_lookahead: 0,
    background_queue: 0,
  });
  const least = await validatePlan(planOf(1, { residency: disk(1) }), { model }).catch(({ message }) =>
    Number(/is (\d+) bytes/.exec(message)[1]),
  );
  const cases = [
    ["From host memory", { mode: "layerwise_host", device_layer_window: 2 }],
    ...[0, 160, 320].map((more) => [
      `From the disk, least budget${more ? ` + ${more} MiB` : ""}`,
      disk(least + more * MIB),
    ]),
  ];
  const layerBytes = 40 * MIB;
  const copies = Array.from({ length: 16 }, () => new Uint8Array(layerBytes).fill(2));
  const fromHost = (target, layer) => target.set(copies[layer % 16]) ?? layerBytes;
  await (await loadModel(planOf(1, { prepared_checkpoint_cache: prepared }), { model })).dispose();
  const files = readdirSync(prepared.directory).map((name) => openSync(`${prepared.directory}/${name}`));
  const fromDisk = (target, layer) => readSync(files[layer % files.length], target, 0, layerBytes, 0);
  console.log(
    "| Layers | Threads | MiB a token | Transfer, ms | Compute, ms | Token, ms | Of the larger |\n|---|--:|--:|--:|--:|--:|--:|",
  );
  for (const threads of [1, 2]) {
    const resident = await loadModel(planOf(threads, { prepared_checkpoint_cache: prepared }), { model });
    for (const [name, residency] of cases) {
      const session = await loadModel(planOf(threads, { residency, prepared_checkpoint_cache: prepared }), { model });
      await decode(session, 2);
      const { bytes } = await decode(session, 2);
      const [transfer, compute, token] = await medians([
        transferOf(bytes, layerBytes, residency.mode === "layerwise_host" ? fromHost : fromDisk),
        ...[resident, session].map((own) => async () => (await decode(own)).time),
      ]);
      const figures = [bytes / MIB, transfer, compute, token].map((figure) => figure.toFixed(0));
      console.log(
        `| ${name} | ${threads} | ${figures.join(" | ")} | ${(token / Math.max(transfer, compute)).toFixed(2)} |`,
      );
      await session.dispose();
    }
    await resident.dispose();
  }
}

async function cachedExperts() {
  const model = here("models/routed");
  const shape = { layers: 12, hidden: 1024, mlp: 256, heads: 16, kvHeads: 4, vocabulary: 8192, experts: 32, active: 4 };
  if (!existsSync(`${model}/config.json`)) writeCheckpoint(model, shape);
  const weight_transformation = { mode: "affine", bits: 4, group_size: 64 };
  const sessions = [];
  for (const keys of [{}, { expert_cache: {} }])
    sessions.push(await loadModel(planOf(2, { weight_transformation, ...keys }), { model }));
  const [resident, cached] = await medians(sessions.map((session) => async () => (await decode(session, 65)).time));
  console.log(
    `\nExperts: resident ${resident.toFixed(1)} ms a token, warm cache ${cached.toFixed(1)} ms, which is ${(resident / cached).toFixed(2)} of the speed\n`,
  );
  for (const session of sessions) await session.dispose();
}

if (part !== "experts") await streamedLayers();
if (part !== "layers") await cachedExperts();
