import { expect } from "vitest";
import { Device } from "../../src/engine/device.js";
import { Executor } from "../../src/engine/executor.js";
import { WeightStore } from "../../src/engine/weights/store.js";
import { GraphBuilder } from "../../src/graph/builder.js";
import { PACKED_DOTS } from "../../src/host/profile.js";
import { nodeHost } from "../../src/node/host.js";
import { CompilePipeline } from "../../src/planner/pipeline.js";
import { HARDWARE_GEOMETRIES, SOFTWARE_GEOMETRIES, targetOf } from "../../src/planner/target.js";
import { afterThisFile } from "./cleanup.js";
import { THOROUGH } from "./effort.js";

export const WEBGPU = { backend: "webgpu", device: process.env.PLANRUN_TEST_ADAPTER || "gpu:0" };
export const CPU = { backend: "cpu", device: "cpu:0" };
export const REFERENCE = { backend: "reference", device: "cpu:0" };

/** One device of each backend. */
export const DEVICES = [REFERENCE, WEBGPU, CPU];

/** With no limit listed, a device is opened with WebGPU's defaults, and enforces them. */
export const profileOf = (spec, extra = {}) => ({
  ...spec,
  capabilities: { exact_completion: true },
  features: [],
  limits: {},
  ...extra,
});

/** Not any device's default: several columns to a team, and sizes that divide nothing. */
const UNUSUAL_GEOMETRIES = {
  decode: {
    linear: { style: "direct", workgroup: 32, threads_per_row: 4, rows_per_thread: 3, columns: 3, subgroups: true },
    attention: { style: "tiled", threads_per_query: 8, shared_heads: 3, key_splits: 3 },
    reduce_threads: 2,
    sample_threads: 1,
  },
  prefill: {
    linear: { style: "tiled", threads_x: 5, threads_y: 3, packed_dots: true },
    attention: { style: "registers", threads_per_query: 32, shared_heads: 2, key_splits: 5 },
    reduce_threads: 32,
    sample_threads: 8,
  },
};

const WEBGPU_ENGINES = Object.entries({
  hardware: HARDWARE_GEOMETRIES,
  software: SOFTWARE_GEOMETRIES,
  unusual: UNUSUAL_GEOMETRIES,
}).flatMap(([name, geometries]) =>
  ["decode", "prefill"].map((phase) => ({
    name: `webgpu, ${name} ${phase}`,
    profile: profileOf(WEBGPU, { geometries }),
    phase,
  })),
);

export const ADAPTER_FEATURES = process.env.PLANRUN_TEST_FEATURES.split(",");

/** The optional paths that this adapter has. A software adapter's subgroups are narrower than one team, and as wide as another. */
export const PATH_ENGINES = [
  ["subgroups", "decode", HARDWARE_GEOMETRIES],
  ["subgroups", "decode", UNUSUAL_GEOMETRIES],
  [PACKED_DOTS, "prefill", HARDWARE_GEOMETRIES],
  [PACKED_DOTS, "prefill", UNUSUAL_GEOMETRIES],
  ["shader-f16", "prefill", HARDWARE_GEOMETRIES],
]
  .filter(([feature]) => ADAPTER_FEATURES.includes(feature))
  .map(([feature, phase, geometries]) => ({
    name: `webgpu, ${geometries === HARDWARE_GEOMETRIES ? "hardware" : "unusual"} ${feature}`,
    profile: profileOf(WEBGPU, { geometries, features: [feature] }),
    phase,
    feature,
  }));

nodeHost.cpu.enableRelaxedSimd();

export const CPU_ENGINES = [
  ["relaxed", ["relaxed-simd", "simd"], 2],
  ["plain", ["simd"], 1],
].flatMap(([name, features, threads]) =>
  ["prefill", "decode"].map((phase) => ({
    name: `cpu, ${name} SIMD ${phase}`,
    profile: profileOf(CPU, { features, threads }),
    phase,
  })),
);

/** Every way that a kernel can run, apart from the reference. */
export const ENGINES = [...WEBGPU_ENGINES, ...CPU_ENGINES];

export const REFERENCE_ENGINE = { name: "reference", profile: profileOf(REFERENCE), phase: "prefill" };

/** One engine for each backend and instruction set. A software adapter is slow at the hardware geometries. */
export const BACKEND_ENGINES = [REFERENCE_ENGINE, WEBGPU_ENGINES[THOROUGH ? 0 : 2], CPU_ENGINES[0], CPU_ENGINES[2]];

const opened = new Map();

function deviceFor(profile) {
  const key = JSON.stringify({ ...profile, geometries: undefined });
  if (!opened.has(key)) {
    const device = Device.open(nodeHost, profile);
    opened.set(key, device);
    afterThisFile(async () => {
      opened.delete(key);
      await (await device).dispose();
    });
  }
  return opened.get(key);
}

/** Loads a Program, hands its executor to `use`, and frees it. */
export async function withProgram(profile, program, params, use) {
  const device = await deviceFor(profile);
  // A feature that fails its known-answer test is dropped, and its path would then pass here without having run.
  expect(device.profile.features).toEqual(profile.features);
  const store = await WeightStore.allocate(nodeHost, device, program);
  const executor = await Executor.create(device, program, store);
  try {
    await store.load(params);
    return await use(executor, device);
  } finally {
    executor.dispose();
    store.dispose();
  }
}

export function compileGraph({ profile, phase }, graph, { binding = {}, options = {}, target = {}, inArena } = {}) {
  const pipeline = new CompilePipeline({ ...targetOf(profile), ...target }, options);
  const mir = graph instanceof GraphBuilder ? { stage: "mir", graph: graph.toJSON() } : pipeline.lowerHir(graph);
  return pipeline.specializeLir(pipeline.planLir(pipeline.optimize(mir), inArena), { phase, ...binding });
}

/** Compiles a graph and runs it once. */
export function runGraph(engine, graph, { inputs = {}, params = {}, dims, ...compile } = {}) {
  const program = compileGraph(engine, graph, compile);
  return withProgram(engine.profile, program, new Map(Object.entries(params)), (executor) =>
    executor.run(program.variants[0], { inputs, dims }),
  );
}
