import {
  copyFileSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import { loadOnCandidate } from "../src/engine/loading/loaded-model.js";
import { GREEDY } from "../src/engine/settings.js";
import { Places, Usage } from "../src/engine/weights/places.js";
import { readModel } from "../src/models/model.js";
import { nodeHost } from "../src/node/host.js";
import { validatePlan } from "../src/node/index.js";
import { internalsOf } from "../src/plan/execution-plan.js";
import { planModel } from "../src/planner/plan-model.js";
import { planrun, planrunJson } from "./support/cli.js";
import { CPU, profileOf, WEBGPU } from "./support/devices.js";
import { planFile, planOf, scratchFile, scratchFolder } from "./support/models.js";
import { checkpoint, DENSE, fromDisk, leastFor, PROMPT, ROUTED, replyOf, withLoaded } from "./support/residency.js";

const [dense, routed] = [checkpoint(DENSE), checkpoint(ROUTED)];
const LEAST = await leastFor(dense, { residency: fromDisk(1) });
const AFFINE = { weight_transformation: { mode: "affine", bits: 4, group_size: 32 } };

describe("validation", () => {
  it.each([
    ["/residency/device_budget_bytes", dense, (bytes) => ({ residency: fromDisk(bytes) })],
    ["/residency/host_budget_bytes", dense, (bytes) => ({ residency: fromDisk(LEAST, bytes, 3) })],
    [
      "/residency/device_budget_bytes",
      dense,
      (bytes) => ({ residency: { mode: "layerwise_host", device_layer_window: 3, device_budget_bytes: bytes } }),
    ],
    [
      "/residency/host_budget_bytes",
      dense,
      (bytes) => ({ residency: { mode: "layerwise_host", device_layer_window: 1, host_budget_bytes: bytes } }),
    ],
    ...["scratch_bytes", "device_budget_bytes", "host_budget_bytes"].map((key) => [
      `/expert_cache/${key}`,
      routed,
      (bytes) => ({ expert_cache: { [key]: bytes } }),
    ]),
  ])("gives the very least for %s", async (path, model, keysFor) => {
    const least = await leastFor(model, keysFor(1));
    await validatePlan(planOf(keysFor(least)), { model });
    await expect(validatePlan(planOf(keysFor(least - 1)), { model })).rejects.toMatchObject({
      diagnostics: [{ code: "over_budget", path }],
    });
  });

  it("refuses a cache for a model with no experts", () =>
    expect(validatePlan(planOf({ expert_cache: {} }), { model: dense })).rejects.toMatchObject({
      diagnostics: [{ code: "no_experts" }],
    }));
});

it("a prompt's chunks share one pass of the layers, as far as the memory limit lets them", async () => {
  const passes = (limits) =>
    withLoaded(dense, { residency: fromDisk(LEAST), limits }, async (session) => {
      const { values, stats } = await replyOf(session, { maxTokens: 1 });
      return { values, passes: stats.residency.misses / DENSE.layers, peak: stats.device_peak_bytes };
    });
  const free = await passes({});
  const tight = await passes({ device_memory_bytes: free.peak - 5 * 8 * DENSE.hidden * 4 });
  expect([free.passes, tight.passes, tight.values]).toEqual([1, 3, free.values]);
});

it("an expert cache that is left to the planner takes what the limit leaves, and stops missing when it holds all", async () => {
  const run = (limits) =>
    withLoaded(routed, { expert_cache: {}, limits }, async (session) => [
      await replyOf(session),
      await replyOf(session),
    ]);
  const [cold, warm] = await run({});
  expect(cold.stats.expert_cache.misses).toBeGreaterThan(0);
  expect(warm.stats.expert_cache).toMatchObject({
    hits: cold.stats.expert_cache.hits + cold.stats.expert_cache.misses,
    misses: 0,
    evictions: 0,
    bytes_to_device: 0,
  });
  const limit = cold.stats.device_peak_bytes - 150_000;
  const [, tight] = await run({ device_memory_bytes: limit });
  expect(tight.values).toEqual(cold.values);
  expect(tight.stats.device_peak_bytes).toSatisfy((bytes) => bytes <= limit && bytes > limit - 13_000);
  expect(tight.stats.expert_cache).toMatchObject({ evictions: expect.toSatisfy(Boolean), bytes_from_disk: 0 });
});

it.each([
  ["least_recently_used", [1, 2, 0]],
  ["least_frequently_used", [1, 3, 4]],
])("%s evicts in its stated order", (policy, evicted) => {
  const usage = new Usage(9, policy);
  const places = new Places(3, usage);
  const order = [];
  for (const items of [[2, 1, 0], [2], [0], [3], [4], [5]]) {
    usage.record(items);
    for (const item of items.filter((own) => places.find(own) === undefined)) {
      const before = [0, 1, 2, 3, 4, 5].filter((own) => places.find(own) !== undefined);
      places.admit(item, (own) => items.includes(own));
      order.push(...before.filter((own) => places.find(own) === undefined));
    }
  }
  expect(order).toEqual(evicted);
});

it.each([CPU, WEBGPU])(
  "on $backend, a window and a cache that span several bindings give the same bits",
  async (spec) => {
    const model = await readModel(nodeHost, routed, undefined, {});
    const profile = profileOf(spec, { features: [], limits: { maxStorageBufferBindingSize: 26_112 } });
    const logitsUnder = async (keys) => {
      const plan = planOf({ limits: { context_tokens: 32, prefill_chunk_tokens: 8 }, ...keys });
      const program = planModel(internalsOf(plan).data, model.graph, profile);
      const loaded = await loadOnCandidate(
        nodeHost,
        plan,
        model,
        { spec, ranks: [{ rank: 0, spec, profile, program }] },
        {},
      );
      await loaded.sequence.step("prefill", PROMPT.slice(0, 8));
      const { logits } = await loaded.sequence.step("decode", [3], GREEDY, { logits: true });
      await loaded.dispose();
      return [logits, program.regions.map(({ id }) => id)];
    };
    const [expected] = await logitsUnder({ expert_cache: { device_budget_bytes: 0 } });
    const [actual, regions] = await logitsUnder({
      expert_cache: { device_budget_bytes: 65_000 },
      residency: { mode: "layerwise_host", device_layer_window: 2 },
    });
    expect(regions).toEqual(expect.arrayContaining(["experts.0.2", "experts.scratch", "window.1.0"]));
    expect(actual).toEqual(expected);
  },
);

describe.each([
  ["layers straight from the disk", DENSE, { device: CPU, residency: fromDisk(LEAST) }],
  ["layers through the host", DENSE, { residency: fromDisk(LEAST, 170_000, 3, 2) }],
  ["experts", ROUTED, { expert_cache: { device_budget_bytes: 30_000, host_budget_bytes: 30_000 } }],
])("with %s", (_, shape, keys) => {
  it.each([
    ["cut", (path) => truncateSync(path, 20_000), /model.safetensors changed/],
    [
      "replaced",
      (path) => renameSync(join(checkpoint(shape, { seed: 2 }), "model.safetensors"), path),
      /model.safetensors changed/,
    ],
    [
      "overwritten",
      (path) => copyFileSync(join(checkpoint(shape, { seed: 2 }), "model.safetensors"), path),
      /model.safetensors changed/,
    ],
    ["removed", rmSync, /model.safetensors cannot be read: there is no such file/],
  ])("a checkpoint that is %s in mid-run is an error, then and later", (__, damage, message) => {
    const model = checkpoint(shape);
    return withLoaded(model, keys, async (session) => {
      const { tokens } = (await replyOf(session, { maxTokens: 20 })).values;
      const seen = [];
      const reading = async () => {
        for await (const { token } of session.generate(PROMPT, { temperature: 0, maxTokens: 20, reuse: "none" }))
          if (seen.push(token) === 2) damage(join(model, "model.safetensors"));
      };
      await expect(reading()).rejects.toThrow(message);
      expect(seen).toEqual(tokens.slice(0, seen.length));
      await expect(replyOf(session)).rejects.toThrow(message);
    });
  });

  it("a reply that is aborted in mid-pass leaves the next one right", () =>
    withLoaded(checkpoint(shape), keys, async (session) => {
      const { values } = await replyOf(session);
      for (const delay of [0, 2, 5, 11]) {
        await replyOf(session, { maxTokens: 25, signal: AbortSignal.timeout(delay) }).catch((error) =>
          expect(error.name).toBe("TimeoutError"),
        );
        expect((await replyOf(session, { reuse: "prompt" })).values).toEqual(values);
      }
    }));
});

describe("the prepared cache", async () => {
  const least = await leastFor(dense, { device: CPU, ...AFFINE, residency: fromDisk(1) });
  const expected = (await withLoaded(dense, { device: CPU, ...AFFINE }, replyOf)).values;

  async function run(directory, { model = dense, max_bytes = "1 MiB", host = nodeHost } = {}) {
    const notices = [];
    let bytesRead = 0;
    const openModel = async (...args) => {
      const files = await host.openModel(...args);
      const counted = (source) => ({
        ...source,
        read(offset, target) {
          if (offset > 0) bytesRead += target.length;
          return source.read(offset, target);
        },
      });
      return { ...files, open: (name) => files.open(name).then((source) => source && counted(source)) };
    };
    const keys = {
      device: CPU,
      ...AFFINE,
      residency: fromDisk(least),
      prepared_checkpoint_cache: { directory, max_bytes },
    };
    const { values } = await withLoaded(model, keys, replyOf, {
      host: { ...host, openModel },
      onNotice: (notice) => notices.push(notice),
    });
    return { values, notices, share: bytesRead / statSync(join(model, "model.safetensors")).size };
  }
  const bytesIn = (folder) => readdirSync(folder).reduce((sum, name) => sum + statSync(join(folder, name)).size, 0);

  it("converts once, and then reads no matrix of the checkpoint", async () => {
    const folder = scratchFolder();
    expect(await run(folder)).toEqual({
      values: expected,
      notices: [],
      share: expect.toSatisfy((share) => share > 0.9 && share < 1.1),
    });
    expect(await run(folder)).toEqual({
      values: expected,
      notices: [],
      share: expect.toSatisfy((share) => share < 0.05),
    });
  });

  it("trusts no file that is cut, damaged, half written or another checkpoint's", async () => {
    const folder = scratchFolder();
    await run(folder, { model: checkpoint(DENSE, { seed: 3 }) });
    const others = readdirSync(folder);
    expect((await run(folder)).values).toEqual(expected);
    const [cut, damaged, killed] = readdirSync(folder)
      .filter((name) => !others.includes(name))
      .map((name) => join(folder, name));
    truncateSync(cut, 100);
    writeFileSync(damaged, readFileSync(damaged).fill(7, 40, 44));
    renameSync(killed, `${killed}.1.tmp`);
    utimesSync(`${killed}.1.tmp`, 0, 0);
    expect(await run(folder)).toMatchObject({ values: expected, notices: [expect.stringMatching(/is damaged/)] });
    expect(readdirSync(folder).filter((name) => name.endsWith(".tmp"))).toEqual([]);
    expect(await run(folder)).toMatchObject({ values: expected, notices: [] });
  });

  it("keeps within max_bytes, at the cost of older checkpoints first", async () => {
    const folder = scratchFolder();
    await run(folder, { model: checkpoint(DENSE, { seed: 3 }) });
    const whole = bytesIn(folder);
    expect(await run(folder, { max_bytes: whole })).toMatchObject({ values: expected, notices: [] });
    expect(bytesIn(folder)).toBe(whole);
    expect(await run(folder, { max_bytes: 20_000 })).toMatchObject({
      values: expected,
      notices: [expect.stringMatching(/too small/)],
    });
    expect(bytesIn(folder)).toBeLessThanOrEqual(20_000);
  });

  it("leaves nothing behind when the disk fills up, and runs all the same", async () => {
    const full = (file) => ({
      ...file,
      write: (offset, bytes) => (offset > 0 ? Promise.reject(new Error("ENOSPC")) : file.write(offset, bytes)),
    });
    const cache = {
      ...nodeHost.cache,
      create: (path, bytes, fill) => nodeHost.cache.create(path, bytes, (file) => fill(full(file))),
    };
    const folder = scratchFolder();
    expect(await run(folder, { host: { ...nodeHost, cache } })).toMatchObject({
      values: expected,
      notices: [expect.stringMatching(/ENOSPC/)],
    });
    expect(readdirSync(folder)).toEqual([]);
    expect((await run(join(scratchFile("file", ""), "below"))).values).toEqual(expected);
  });
});

it("a streamed run is recorded and replayed", async () => {
  const record = join(scratchFolder(), "run.json");
  const plan = planFile({
    device: CPU,
    model: routed,
    ...AFFINE,
    residency: { mode: "layerwise_host", device_layer_window: 1 },
    expert_cache: { device_budget_bytes: 9000 },
  });
  await planrunJson([
    "generate",
    plan,
    "--tokens",
    "1,2,3",
    "--temperature",
    "1",
    "--max-tokens",
    "6",
    "--record",
    record,
  ]);
  expect(await planrunJson(["replay", record])).toMatchObject({ matches: true });
});

it("an upload that a call asks for ahead is not counted in the next, however soon that comes", async () => {
  const copy = (target, source) => setTimeout(10).then(() => target.set(source));
  const keys = { device: CPU, residency: { mode: "layerwise_host", device_layer_window: 3 } };
  const [atOnce, afterPause] = await withLoaded(
    dense,
    keys,
    async (session) => {
      const moved = async () => (await replyOf(session, { maxTokens: 1 })).stats.residency.bytes_to_device;
      await moved();
      return [await moved(), await setTimeout(100).then(moved)];
    },
    { host: { ...nodeHost, cpu: { ...nodeHost.cpu, copy } } },
  );
  expect(atOnce).toBe(afterPause);
});

describe("init", () => {
  const initAndExplain = async (model, memory, ...more) => {
    const { stdout, stderr } = await planrun(["init", "--model", model, "--memory", memory, ...more]);
    expect(stderr).toBe("");
    return planrunJson(["explain", scratchFile("plan.yaml", stdout), ...more]);
  };

  it("fits Qwen3-30B-A3B's shape in 8 GiB with an expert cache, from headers alone", async () => {
    const shape = {
      layers: 48,
      hidden: 2048,
      mlp: 768,
      heads: 32,
      kvHeads: 4,
      headSize: 128,
      vocabulary: 151_936,
      experts: 128,
      active: 8,
    };
    const { plan, memory, tiers, model } = await initAndExplain(checkpoint(shape, { headersOnly: true }), "8GiB");
    expect([plan.residency.mode, plan.weight_transformation.bits, Math.round(model.parameters / 1e9)]).toEqual([
      "fully_resident",
      4,
      30,
    ]);
    expect(memory.device_bytes).toSatisfy((bytes) => bytes <= 2 ** 33 && bytes > 0.99 * 2 ** 33);
    expect(tiers.bytes_per_token.from_disk).toBe((48 * 8 * 3 * 2048 * 768 * 4.5) / 8);
    expect(plan.prepared_checkpoint_cache.max_bytes).toBeGreaterThan(16e9);
  });

  it("streams a dense model that fits no other way, and keeps what it can", async () => {
    const shape = { layers: 32, hidden: 4096, mlp: 14_336, heads: 32, kvHeads: 8, vocabulary: 32_000 };
    const { plan, memory, tiers } = await initAndExplain(checkpoint(shape, { headersOnly: true }), "2GiB");
    expect([plan.residency.mode, plan.weight_transformation.bits]).toEqual(["dense_disk_stream", 4]);
    expect(2 ** 31 - memory.device_bytes).toSatisfy((left) => left >= 0 && left < tiers.layers.device_bytes / 2);
  });
});
