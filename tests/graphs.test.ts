import { afterEach, describe, expect, it, vi } from "vitest";
import { compareTrials } from "../src/engine/measure.js";
import { nodeHost } from "../src/node/host.js";
import { DeviceFallbackError, Graph, GraphDevices, JitRuntime } from "../src/node/index.js";
import { CPU, DEVICES, REFERENCE, WEBGPU } from "./support/devices.js";
import { watchedHost } from "./support/watched-host.js";

const tensor = (shape, ...values) => ({ shape, data: Float32Array.from(values) });
const W = Float32Array.of(1, 2, 3, 4, 5, -6);
const x = tensor([1, 2], 1, 1);
const Y = { y: tensor([1, 3], 5, 7, 0) };
const ABSENT = { backend: "webgpu", device: "gpu:9" };
const ON_CPU = { allow: ["cpu", "reference"] };

function layer() {
  const graph = new Graph();
  graph.output("y", graph.relu(graph.matmul(graph.input("x", ["batch", 2]), graph.param("w", [2, 3]))));
  return graph;
}

const owned = [];
afterEach(() => Promise.all(owned.splice(0).map((resource) => resource.dispose())));
const own = (resource) => owned[owned.push(resource) - 1];

async function devicesOf(policy) {
  const devices = own(await GraphDevices.create(layer(), policy));
  devices.setParam("w", W);
  return devices;
}

/** Lets a test see and break the WebGPU devices that the public classes open. */
function watchGpus(sabotage) {
  const watched = watchedHost(sabotage);
  vi.spyOn(nodeHost, "gpus").mockImplementation(watched.host.gpus);
  return watched;
}

describe.each(DEVICES)("a graph on $backend", (device) => {
  it("runs at any shape from one copy of its params, and follows their changes", async () => {
    const devices = await devicesOf();
    expect(await devices.run(device, { x })).toEqual(Y);
    for (let batch = 0; batch < 11; batch++) {
      const { y } = await devices.run(device, { x: { shape: [batch, 2], data: new Float32Array(2 * batch).fill(1) } });
      expect([y.shape, [...y.data.slice(-3)]]).toEqual([[batch, 3], batch ? [5, 7, 0] : []]);
    }
    const before = devices.run(device, { x });
    devices.setParamTyped("w", Uint16Array.of(0x3c00, 0, 0, 0x4000, 0, 0x3800), "f16");
    expect([await before, await devices.run(device, { x })]).toEqual([Y, { y: tensor([1, 3], 3, 0, 0.5) }]);
  });

  it("has the builder's composite ops", async () => {
    const g = new Graph();
    const a = g.input("a", [2, 2, 2]);
    const flat = g.reshape(a, [2, 4]);
    const outputs = {
      batched: [g.matmul(a, g.slice(a, 0, 1, 2)), [2, 2, 2], [19, 22, 43, 50, 67, 78, 91, 106]],
      gram: [g.matmul(flat, g.transpose(flat)), [2, 2], [30, 70, 70, 174]],
      sum: [g.sum(a, { axis: 0 }), [2, 2], [6, 8, 10, 12]],
      mean: [g.mean(a, { axis: -2, keepDims: true }), [2, 1, 2], [2, 3, 6, 7]],
      max: [g.max(g.reshape(a, [8])), [], [8]],
      picked: [
        g.cast(g.where(g.less(flat, 3), g.neg(flat), g.minimum(flat, 6)), "i32"),
        [2, 4],
        [-1, -2, 3, 4, 5, 6, 6, 6],
      ],
      joined: [g.concat([g.slice(flat, -1, 3, 4), g.slice(flat, 1, 0, 1)], -1), [2, 2], [4, 1, 8, 5]],
    };
    for (const [name, [value]] of Object.entries(outputs)) g.output(name, value);
    const results = await own(await GraphDevices.create(g)).run(device, {
      a: tensor([2, 2, 2], 1, 2, 3, 4, 5, 6, 7, 8),
    });
    for (const [name, [, shape, values]] of Object.entries(outputs))
      expect([name, results[name].shape, [...results[name].data]]).toEqual([name, shape, values]);
  });

  it("runs on a JitRuntime, which counts launches, bytes and cache hits", async () => {
    const jit = own(new JitRuntime({ device, profiling: true }));
    const w = { shape: [2, 3], data: W.slice() };
    const { kernels } = await jit.plan(layer(), { x, w });
    expect(await jit.execute(layer(), kernels, { x, w })).toEqual(Y);
    w.data[0] = 2;
    expect((await jit.execute(layer(), JSON.parse(JSON.stringify(kernels)), { x, w })).y.data[0]).toBe(6);
    const stats = jit.stats();
    expect(stats).toMatchObject({
      executions: 2,
      kernelLaunches: 2,
      bytesTransferred: 2 * (8 + 24 + 12),
      cacheHitRate: 0.5,
    });
    expect(stats.kernels).toEqual([
      { key: kernels[0].key, name: "matmul+relu", launches: 2, milliseconds: expect.any(Number) },
    ]);
    expect(stats.totalMilliseconds).toBeGreaterThan(stats.kernels[0].milliseconds);
  });
});

describe("GraphDevices", () => {
  it("reports, resolves and compiles by its policy", async () => {
    const devices = await devicesOf(ON_CPU);
    expect([
      devices.devices,
      devices.fastest(),
      devices.resolve("reference"),
      devices.resolveChain([ABSENT, "reference", CPU]),
    ]).toEqual([[CPU, REFERENCE], CPU, REFERENCE, REFERENCE]);
    expect(
      devices
        .report()
        .filter(({ blocker }) => !blocker)
        .map(({ estimatedSeconds }) => estimatedSeconds > 0),
    ).toEqual([true, true]);
    devices.setPolicy({ ...ON_CPU, prefer: ["reference"], deny: ["cpu"] });
    expect(devices.policy).toEqual({ ...ON_CPU, prefer: ["reference"], deny: ["cpu"], strategy: "cost_model" });
    expect(devices.report()).toContainEqual(expect.objectContaining({ ...CPU, blocker: "the policy denies it" }));
    await expect(devices.run(CPU, { x })).rejects.toMatchObject({ code: "device_unavailable" });
    const compiled = [
      devices.compileFastest(),
      devices.compileResolved(),
      devices.compileChain([CPU, REFERENCE]),
      devices.compileResolvedWithInputs({ x }),
    ];
    for (const executable of await Promise.all(compiled))
      expect([executable.device, await executable.run({ x })]).toEqual([REFERENCE, Y]);
    expect((await compiled[3]).program.variants[0].dims).toEqual({ batch: 1 });
  });

  it("gives the same outputs through every way of running, before and after its cache is dropped", async () => {
    const devices = await devicesOf(ON_CPU);
    expect(await devices.warmAll({ batch: 1 })).toEqual([CPU, REFERENCE]);
    await devices.syncParamsToAll();
    const all = () =>
      Promise.all([
        devices.runFastest({ x }),
        devices.runResolved({ x }, "reference"),
        devices.runResolvedWithInputs({ x }),
        devices.runChain({ x }).then(({ outputs }) => outputs),
      ]);
    expect(await all()).toEqual([Y, Y, Y, Y]);
    await devices.invalidateCache();
    expect(await all()).toEqual([Y, Y, Y, Y]);
    await devices.dispose();
    await expect(devices.run(CPU, { x })).rejects.toMatchObject({ code: "disposed" });
  });

  it("takes a hint, then the environment, then cost", async () => {
    vi.stubEnv("PLANRUN_DEVICE_CHAIN", "webgpu/gpu:9,reference");
    vi.stubEnv("PLANRUN_DENY_DEVICES", "webgpu");
    const devices = own(await GraphDevices.fromEnv(layer()));
    devices.setParam("w", W);
    expect([devices.policy.deny, devices.resolve(CPU), devices.resolve(), devices.fastest()]).toEqual([
      ["webgpu"],
      CPU,
      REFERENCE,
      CPU,
    ]);
    expect(await devices.runChain({ x })).toMatchObject({ device: REFERENCE, fallbacks: [ABSENT] });
    vi.stubEnv("PLANRUN_DEVICE", "gpu");
    await expect(GraphDevices.fromEnv(layer())).rejects.toThrow(/PLANRUN_DEVICE names "gpu".*cpu\/cpu:0/);
  });

  it("measures if its policy says so, and never takes a device whose outputs differ", async () => {
    const devices = await devicesOf({ ...ON_CPU, strategy: "benchmark" });
    const benchmark = vi.spyOn(devices, "benchmark");
    const chosen = [await devices.resolveWithInputs({ x }), await devices.resolveWithInputs({ x })];
    const [[{ value: measured }], { length: calls }] = [benchmark.mock.settledResults, benchmark.mock.calls];
    expect([calls, chosen, measured.map(({ agrees }) => agrees)]).toEqual([
      1,
      [measured[0].device, measured[0].device],
      [true, true],
    ]);
    const trials = [
      { device: CPU, seconds: 2, outputs: [[1, 2]] },
      { device: ABSENT, seconds: 1, outputs: [[1, Number.NaN]] },
    ];
    expect(compareTrials(trials, 0.01).map(({ device, agrees }) => [device, agrees])).toEqual([
      [ABSENT, false],
      [CPU, true],
    ]);
  });

  it("knows a device that cannot hold the graph from the shapes alone", async () => {
    const devices = await devicesOf();
    expect(devices.report({ batch: 2 ** 27 })).toContainEqual(
      expect.objectContaining({ ...CPU, blocker: expect.stringContaining("binds at most") }),
    );
  });

  it.each([
    ['no input "z"', (devices) => devices.run(CPU, { x, z: x })],
    ['the input "x" is missing', (devices) => devices.run(CPU, {})],
    ["needs 2 values, and has 1", (devices) => devices.run(CPU, { x: tensor([1, 2], 1) })],
    [
      "has shape [2, 1], and the graph wants [batch, 2]",
      (devices) => devices.runTry([CPU, REFERENCE], { x: tensor([2, 1], 1, 1) }),
    ],
    ["of type Float32Array", (devices) => devices.run(CPU, { x: { shape: [1, 2], data: [1, 1] } })],
    ['no param "v"', async (devices) => devices.setParam("v", W)],
    ["needs 6 values", async (devices) => devices.setParam("w", W.slice(1))],
    ["needs 12 bytes of bf16", async (devices) => devices.setParamTyped("w", W, "bf16")],
    ["have not been set: w", async () => own(await GraphDevices.create(layer())).run(CPU, { x })],
    ["which is no device; present:", (devices) => devices.runTry(["cuda", CPU], { x })],
    ['has no "alow"', async (devices) => devices.setPolicy({ alow: [] })],
  ])("refuses: %s", async (says, call) => {
    await expect(call(await devicesOf())).rejects.toMatchObject({
      code: "input_invalid",
      message: expect.stringContaining(says),
    });
  });

  it.each([
    ["compiling", { createShaderModule: (descriptor) => ({ ...descriptor, code: "not WGSL" }) }],
    ["allocating", { createBuffer: (descriptor) => ({ ...descriptor, size: 2 ** 40 }) }],
  ])("runTry goes on when webgpu fails at %s, and else lists every attempt", async (says, sabotage) => {
    const { buffers } = watchGpus(sabotage);
    const devices = await devicesOf();
    const attempts = [
      { ...ABSENT, reason: expect.any(String) },
      { ...WEBGPU, reason: expect.stringContaining(says) },
    ];
    expect(await devices.runTry([ABSENT, WEBGPU, CPU], { x })).toEqual({
      device: CPU,
      outputs: Y,
      fallbacks: attempts,
    });
    const error = await devices.runTry([ABSENT, WEBGPU], { x }).catch((thrown) => thrown);
    expect([error instanceof DeviceFallbackError, error.attempts, buffers.size]).toEqual([true, attempts, 0]);
  });

  it("keeps one copy of the params on webgpu, goes on when it is lost, and opens it afresh", async () => {
    const { devices: opened, buffers } = watchGpus();
    const devices = await devicesOf();
    for (let batch = 1; batch < 12; batch++) await devices.compile(WEBGPU, { batch });
    expect(["weight.0", "arena.0"].map((name) => [...buffers].filter(({ label }) => label === name).length)).toEqual([
      1, 8,
    ]);
    opened[0].destroy();
    expect(await devices.runTry([WEBGPU, CPU], { x })).toMatchObject({
      device: CPU,
      outputs: Y,
      fallbacks: [{ reason: expect.stringContaining("lost") }],
    });
    expect(await devices.runTry([WEBGPU, CPU], { x })).toMatchObject({ device: WEBGPU, outputs: Y });
    await devices.dispose();
    expect(buffers.size).toBe(0);
  });
});

describe("JitRuntime", () => {
  const w = { shape: [2, 3], data: W };
  const inputsOf = (batch) => ({ x: { shape: [batch, 2], data: new Float32Array(2 * batch) }, w });
  const hitsOf = async (config, batches) => {
    const jit = own(new JitRuntime({ device: "cpu", ...config }));
    for (const batch of batches) {
      if (batch === "clear") await jit.clearCache();
      else await jit.execute(layer(), (await jit.plan(layer(), inputsOf(batch))).kernels, inputsOf(batch));
    }
    expect(jit.stats().kernels).toEqual([]);
    return jit.stats().cacheHits;
  };

  it("caches as its config says, oldest out first", async () => {
    expect(await hitsOf({}, [1, 2, 3, 1])).toBe(1);
    expect(await hitsOf({ cacheSize: 2 }, [1, 2, 1, 3, 1])).toBe(1);
    expect(await hitsOf({ caching: false }, [1, 1])).toBe(0);
    expect(await hitsOf({}, [1, "clear", 1])).toBe(0);
  });

  it("tells two graphs of one shape apart, and refuses kernels that are not the graph's", async () => {
    const jit = own(new JitRuntime());
    const other = new Graph();
    other.output("y", other.neg(other.matmul(other.input("x", ["batch", 2]), other.param("w", [2, 3]))));
    const { kernels } = await jit.plan(layer(), { x, w });
    await jit.execute(layer(), kernels, { x, w });
    await expect(jit.execute(other, kernels, { x, w })).rejects.toThrow("is not among those given");
    await expect(jit.execute(layer(), [{ ...kernels[0], input: 1 }], { x, w })).rejects.toThrow("has been edited");
    expect(await jit.execute(other, (await jit.plan(other, { x, w })).kernels, { x, w })).toEqual({
      y: tensor([1, 3], -5, -7, 3),
    });
    expect(jit.stats()).toMatchObject({ executions: 2, cacheMisses: 2 });
  });
});
