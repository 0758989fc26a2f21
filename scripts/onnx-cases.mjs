// Runs a folder of ONNX backend test cases, and prints the passes by operator. It fails if any gives a wrong value.
//
//   node scripts/onnx-cases.mjs FOLDER [BACKEND/DEVICE]
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { readParam } from "../dist/graph/param.js";
import { isRefusal } from "../dist/host/errors.js";
import { readOnnxFile } from "../dist/models/onnx/file.js";
import { readTensor } from "../dist/models/onnx/tensors.js";
import { WireReader } from "../dist/models/onnx/wire.js";
import { nodeHost } from "../dist/node/host.js";
import { ExecutionPlan, loadGraph } from "../dist/node/index.js";

const [folder, selector = "cpu/cpu:0"] = process.argv.slice(2);
if (!folder) throw new Error("usage: node scripts/onnx-cases.mjs FOLDER [BACKEND/DEVICE]");
const [backend, device] = selector.split("/");
const plan = ExecutionPlan.fullyResident({ backend, device });

/** The tolerances of ONNX's own runner. */
const isClose = (actual, expected) =>
  Object.is(actual, expected) ||
  (Number.isFinite(expected) && Math.abs(actual - expected) <= 1e-7 + 1e-3 * Math.abs(expected));

async function tensorsOf(set, kind, infos) {
  const tensors = {};
  for (const [index, { name }] of infos.entries()) {
    const source = await nodeHost.openFile(join(set, `${kind}_${index}.pb`));
    const { shape, param } = await readTensor(new WireReader(source), { start: 0, end: source.size });
    tensors[name] = { shape, data: await readParam(param) };
  }
  return tensors;
}

/** What is wrong with the outputs, if anything is. */
async function faultOf(path, file) {
  const session = await loadGraph(plan, { model: join(path, "model.onnx") });
  try {
    for (const set of readdirSync(path).filter((name) => name.startsWith("test_data_set"))) {
      const outputs = await session.run(await tensorsOf(join(path, set), "input", file.inputs));
      for (const [name, { shape, data }] of Object.entries(await tensorsOf(join(path, set), "output", file.outputs))) {
        const own = outputs[name];
        if (String(own.shape) !== String(shape) || own.data.constructor !== data.constructor)
          return `${name} has another shape or type: [${own.shape}]`;
        const at = data.findIndex((value, index) =>
          data instanceof Int32Array ? own.data[index] !== value : !isClose(own.data[index], value),
        );
        if (at >= 0) return `${name}[${at}] is ${own.data[at]}, and should be ${data[at]}`;
      }
    }
    return undefined;
  } finally {
    await session.dispose();
  }
}

const counts = new Map();
for (const name of readdirSync(folder).filter((own) => existsSync(join(folder, own, "model.onnx")))) {
  const path = join(folder, name);
  const file = await readOnnxFile(await nodeHost.openFile(join(path, "model.onnx")), (location) =>
    nodeHost.openFile(join(path, location)),
  );
  const [outcome, reason] = await faultOf(path, file).then(
    (fault) => [fault ? "wrong" : "passed", fault],
    (error) => [isRefusal(error) ? "refused" : "wrong", error.message],
  );
  if (reason) console.error(`${name}: ${outcome}: ${reason}`);
  if (outcome === "wrong") process.exitCode = 1;
  const operator = [...new Set(file.nodes.map(({ op }) => op))].join("+");
  for (const key of [operator, "all"]) {
    if (!counts.has(key)) counts.set(key, { passed: 0, refused: 0, wrong: 0 });
    counts.get(key)[outcome]++;
  }
}
console.table(Object.fromEntries([...counts].sort(([a], [b]) => (a < b ? -1 : 1))));
