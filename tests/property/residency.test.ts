import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { explain } from "../../src/advise/explain/explanation.js";
import { nodeHost } from "../../src/node/host.js";
import { validatePlan } from "../../src/node/index.js";
import { layOutWindow, overlap } from "../../src/planner/residency/window.js";
import { CPU, WEBGPU } from "../support/devices.js";
import { runs } from "../support/effort.js";
import { familyPath } from "../support/families.js";
import { planOf, scratchFolder } from "../support/models.js";
import { checkpoint, DENSE, fromDisk, leastFor, ROUTED, replyOf, withLoaded } from "../support/residency.js";

const [dense, routed] = [DENSE, ROUTED].map((shape) => checkpoint(shape, { shards: 5 }));
const AFFINE = { weight_transformation: { mode: "affine", bits: 5, group_size: 32 } };

/** A host that counts the checkpoint's files with a read under way. */
function countingHost() {
  const seen = { reading: new Map(), most: 0 };
  const counted = (source) => ({
    ...source,
    async read(offset, target) {
      const count = (by) => seen.reading.set(source.name, (seen.reading.get(source.name) ?? 0) + by);
      seen.most = Math.max(seen.most, [...count(1).values()].filter(Boolean).length);
      await source.read(offset, target).finally(() => count(-1));
    },
  });
  const openModel = async (...args) => {
    const files = await nodeHost.openModel(...args);
    return { ...files, open: (name) => files.open(name).then((source) => source && counted(source)) };
  };
  return { host: { ...nodeHost, openModel }, seen };
}

const slack = fc.oneof(fc.constant(0), fc.nat(60_000), fc.nat(400_000));
const choices = fc.record({
  mode: fc.constantFrom("fully_resident", "layerwise_host", "dense_disk_stream", "dense_disk_stream"),
  window: fc.integer({ min: 1, max: 8 }),
  slacks: fc.tuple(slack, slack, slack, slack, slack),
  closed: fc.tuple(fc.boolean(), fc.boolean(), fc.boolean()),
  lookahead: fc.integer({ min: 1, max: 4 }),
  queue: fc.integer({ min: 1, max: 3 }),
  policy: fc.constantFrom("least_recently_used", "least_frequently_used"),
  max_cached_shards: fc.integer({ min: 1, max: 4 }),
  prepared: fc.boolean(),
});

/** Valid budgets: each is the least that validation allows, and some more. */
async function planFor(
  model,
  base,
  hasExperts,
  { mode, window, slacks, closed, lookahead, queue, policy, max_cached_shards, prepared },
) {
  const keys = {
    ...base,
    max_cached_shards,
    ...(prepared && { prepared_checkpoint_cache: { directory: scratchFolder(), max_bytes: "1 GiB" } }),
  };
  const least = (changes) => leastFor(model, { ...keys, ...changes });
  if (hasExperts) {
    const [expert, scratch_bytes] = [
      await least({ expert_cache: { device_budget_bytes: 1 } }),
      (await least({ expert_cache: { scratch_bytes: 1 } })) + slacks[4],
    ];
    keys.expert_cache = {
      device_budget_bytes: closed[1] && closed[0] ? 0 : expert + slacks[2],
      host_budget_bytes: closed[2] ? 0 : expert + slacks[3],
      scratch_bytes,
      prefill_bank_bytes: Math.ceil(scratch_bytes / queue),
      eviction_policy: policy,
    };
  }
  if (mode === "layerwise_host") {
    const residency = { mode, device_layer_window: window };
    keys.residency = {
      ...residency,
      device_budget_bytes: await least({ residency: { ...residency, device_budget_bytes: 1 } }),
    };
  } else if (mode === "dense_disk_stream") {
    const device = await least({ residency: fromDisk(1) });
    // A model of two layers streams none, and so has no least.
    const host = closed[0]
      ? 0
      : (await least({ residency: fromDisk(device, 1, lookahead) }).catch(() => 1)) + slacks[1];
    keys.residency = fromDisk(device + slacks[0], host, lookahead, queue);
  }
  return keys;
}

describe.each([
  ["a dense model on cpu", dense, { device: CPU }, runs(4, 80)],
  ["a quantized one on cpu", dense, { device: CPU, ...AFFINE }, runs(3, 40)],
  ["a hybrid GGUF on cpu", familyPath("qwen3_5_text.gguf"), { device: CPU }, runs(2, 20)],
  [
    "a windowed model with activations",
    familyPath("gemma3_text"),
    { inspect: ["layers.0", "final_norm"] },
    runs(2, 10),
  ],
  ["GPT-2, unfused", familyPath("gpt2"), { compile: { fusion: false } }, runs(2, 10)],
  ["a quantized one on webgpu", dense, { device: WEBGPU, ...AFFINE }, runs(1, 20)],
  ["experts on cpu", routed, { device: CPU }, runs(4, 80), true],
  [
    "quantized experts on cpu, unfused",
    routed,
    { device: CPU, ...AFFINE, compile: { fusion: false } },
    runs(2, 30),
    true,
  ],
  [
    "quantized experts on cpu, expanded",
    routed,
    { device: CPU, ...AFFINE, compile: { kernel_dispatch: "force_common" } },
    runs(2, 10),
    true,
  ],
  ["experts from GGUF", familyPath("mixtral.gguf"), {}, runs(2, 20), true],
  ["quantized experts on webgpu", routed, { device: WEBGPU, ...AFFINE }, runs(1, 20), true],
])("%s", (name, model, base, numRuns, hasExperts) => {
  it("gives the resident run's bits under any valid budgets, and keeps to them", async () => {
    const expected = (await withLoaded(model, base, replyOf)).values;
    const property = fc.asyncProperty(choices, async (choice) => {
      const keys = await planFor(model, base, hasExperts, choice);
      const { host, seen } = countingHost();
      const [first, second] = await withLoaded(
        model,
        keys,
        async (session) => [await replyOf(session), await replyOf(session)],
        { host },
      );
      expect([first.values, second.values]).toEqual([expected, expected]);
      expect(seen.most).toBeLessThanOrEqual(keys.max_cached_shards);

      const { residency = {}, expert_cache: cache = {} } = keys;
      const plan = planOf({ ...keys, limits: { prefill_chunk_tokens: 8, context_tokens: 48 } });
      const {
        memory,
        tiers: { layers, experts, bytes_per_token },
      } = await explain(await validatePlan(plan, { model }));
      const { stats } = second;
      expect([stats.device_peak_bytes, stats.device_weight_peak_bytes]).toEqual([
        memory.device_bytes,
        memory.weight_bytes,
      ]);
      const used = [
        [
          stats.device_weight_peak_bytes - (experts?.device_bytes ?? 0) - (experts?.scratch_bytes ?? 0),
          residency.device_budget_bytes,
        ],
        [layers?.host_bytes, residency.host_budget_bytes],
        [experts?.device_bytes, cache.device_budget_bytes],
        [experts?.host_bytes, cache.host_budget_bytes],
        [experts?.scratch_bytes, cache.scratch_bytes],
      ];
      expect(used.filter(([bytes, budget]) => bytes > budget)).toEqual([]);
      // The whole prompt is one pass, and each of the four other tokens another.
      if (!hasExperts) expect(stats.residency?.bytes_to_device ?? 0).toBeLessThanOrEqual(5 * bytes_per_token.to_device);
    });
    await fc.assert(property, { seed: name.length, numRuns, endOnFailure: true });
  });
});

it("more budget never means more bytes moved", async () => {
  const moved = (model, keys) =>
    withLoaded(model, keys, async (session) => {
      await replyOf(session);
      const { residency, expert_cache } = (await replyOf(session, { maxTokens: 9 })).stats;
      const { bytes_from_disk = 0, bytes_to_device = 0 } = residency ?? expert_cache ?? {};
      return bytes_from_disk + bytes_to_device;
    });
  const least = await leastFor(dense, { residency: fromDisk(1) });
  const sweeps = [
    (step) => moved(dense, { residency: fromDisk(least + 45_000 * step) }),
    (step) => moved(dense, { residency: fromDisk(least, 55_000 * step) }),
    ...["least_recently_used", "least_frequently_used"].map(
      (eviction_policy) => (step) =>
        moved(routed, { expert_cache: { device_budget_bytes: 40_000 * step, host_budget_bytes: 0, eviction_policy } }),
    ),
  ];
  for (const sweep of sweeps) {
    const bytes = [];
    for (let step = 0; step <= 8; step += runs(4, 1)) bytes.push(await sweep(step));
    expect(bytes).toEqual(bytes.toSorted((a, b) => b - a));
    expect(bytes.at(-1)).toBeLessThanOrEqual(bytes[0] / 2);
  }
});

it("a window takes no more than its heaviest run, and neighbours never share a byte", () => {
  const units = fc.array(
    fc.array(
      fc.integer({ min: 1, max: 9 }).map((size) => 256 * size),
      { minLength: 1, maxLength: 3 },
    ),
    { minLength: 1, maxLength: 12 },
  );
  const property = fc.property(
    units,
    fc.integer({ min: 1, max: 5 }),
    fc.constantFrom(2304, 2 ** 20),
    (sizes, window, regionBytes) => {
      const { regions, places } = layOutWindow(sizes, window, regionBytes);
      for (const { region, offset, bytes } of places.flat())
        expect(offset + bytes).toBeLessThanOrEqual(regions.find(({ id }) => id === region).bytes);
      for (const [unit, own] of places.entries()) {
        expect(own.some((range, at) => overlap([range], own.slice(0, at)))).toBe(false);
        if (window > 1 && unit > 0) expect(overlap(own, places[unit - 1])).toBe(false);
      }
      const heaviest = Math.max(
        ...sizes.map((_, first) =>
          sizes
            .slice(first, first + window)
            .flat()
            .reduce((a, b) => a + b),
        ),
      );
      if (heaviest <= regionBytes) expect(regions.map(({ bytes }) => bytes)).toEqual([heaviest]);
      else expect(Math.max(...regions.map(({ bytes }) => bytes))).toBeLessThanOrEqual(regionBytes);
    },
  );
  fc.assert(property, { seed: 1, numRuns: 500 });
});
