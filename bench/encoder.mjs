// MiniLM's ONNX export at 8 x 128 tokens on cpu, beside ONNX Runtime. Each engine has a process of its own, in turn.
//
//   node bench/encoder.mjs [ROUNDS]
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { nodeHost } from "../dist/node/host.js";

const [given = "3", path] = process.argv.slice(2);
const SHAPE = [8, 128];
const INPUTS = { input_ids: (at) => 1000 + ((37 * at) % 20_000), attention_mask: () => 1, token_type_ids: () => 0 };
const inputsOf = (make) =>
  Object.fromEntries(
    Object.entries(INPUTS).map(([name, valueAt]) => [
      name,
      make(Array.from({ length: SHAPE[0] * SHAPE[1] }, (_, at) => valueAt(at))),
    ]),
  );

async function onnxRuntime(name) {
  const { env, InferenceSession, Tensor } = await import(name);
  env.wasm.numThreads = availableParallelism();
  const session = await InferenceSession.create(readFileSync(path), { intraOpNumThreads: availableParallelism() });
  const inputs = inputsOf((values) => new Tensor("int64", BigInt64Array.from(values, BigInt), SHAPE));
  return () => session.run(inputs);
}

const ENGINES = {
  async planrun() {
    const { ExecutionPlan, loadGraph } = await import("../dist/bin/library.js");
    const session = await loadGraph(ExecutionPlan.fullyResident({ backend: "cpu", device: "cpu:0" }), { model: path });
    const inputs = inputsOf((values) => ({ shape: SHAPE, data: Int32Array.from(values) }));
    return () => session.run(inputs);
  },
  "onnxruntime-web": onnxRuntime,
  "onnxruntime-node": onnxRuntime,
};

if (given in ENGINES) {
  const run = await ENGINES[given](given);
  const times = [];
  let outputs;
  while (times.length < 8) {
    const started = performance.now();
    outputs = await run();
    times.push(performance.now() - started);
  }
  console.log(
    JSON.stringify({ milliseconds: median(times.slice(3)), sample: [...outputs.last_hidden_state.data.slice(-384)] }),
  );
  process.exit();
}

const files = await nodeHost.openModel({ source: "Xenova/all-MiniLM-L6-v2" }, undefined, {});
await files.fetch(["onnx/model.onnx"], {});
const env = { ...process.env, ORT_DISABLE_TELEMETRY: "1" };
const measure = (name) =>
  JSON.parse(
    execFileSync(process.execPath, [fileURLToPath(import.meta.url), name, files.pathOf("onnx/model.onnx")], { env }),
  );
const rounds = Array.from({ length: Number(given) }, () => Object.keys(ENGINES).map(measure));
console.log("| Engine | ms | planrun's speed, as a share of its | Greatest difference |\n|---|--:|--:|--:|");
for (const [index, name] of Object.keys(ENGINES).entries()) {
  const difference = Math.max(...rounds[0][index].sample.map((value, at) => Math.abs(value - rounds[0][0].sample[at])));
  const [milliseconds, ratio] = [() => 1, (round) => round[0].milliseconds].map((by) =>
    median(rounds.map((round) => round[index].milliseconds / by(round))),
  );
  console.log(`| ${name} | ${milliseconds.toFixed(0)} | ${ratio.toFixed(2)} | ${difference.toExponential(0)} |`);
}
