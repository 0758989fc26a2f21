import { describe, expect, it } from "vitest";
import { load } from "../src/engine/load.js";
import { replay } from "../src/engine/record/replay.js";
import { PACKED_DOTS } from "../src/host/profile.js";
import { nodeHost } from "../src/node/host.js";
import { HARDWARE_GEOMETRIES, SOFTWARE_GEOMETRIES } from "../src/planner/target.js";
import { planrunJson } from "./support/cli.js";
import { ADAPTER_FEATURES, CPU, DEVICES, HARDWARE_PROFILE, profileOf, WEBGPU } from "./support/devices.js";
import { expectedOf, familyPath } from "./support/families.js";
import {
  EXPECTED,
  editedModel,
  GREEDY,
  modelPath,
  planFile,
  planOf,
  scratchFile,
  withKeys,
  withModel,
} from "./support/models.js";
import { relativeError } from "./support/numbers.js";
import { watchedHost } from "./support/watched-host.js";

const onWebGpu = (geometries) => ({
  device: WEBGPU,
  device_profile: scratchFile(
    "machine.json",
    JSON.stringify({ ...HARDWARE_PROFILE, devices: [profileOf(WEBGPU, { geometries })] }),
  ),
});
const { prompt, greedy, logits } = EXPECTED["llama-tied"];

it.each(
  [
    ["subgroups", "subgroupShuffleXor", "subgroupShuffleUp"],
    [PACKED_DOTS, "127.0 / max", "100.0 / max"],
    ["shader-f16", "enable f16;", ""],
  ].filter(([feature]) => ADAPTER_FEATURES.includes(feature)),
)("a webgpu driver that gets %s wrong runs without it, and says so", async (feature, right, wrong) => {
  const { host, buffers } = watchedHost({
    createShaderModule: (module) => ({ ...module, code: module.code.replaceAll(right, wrong) }),
  });
  const notices = [];
  const plan = planOf({ ...onWebGpu(HARDWARE_GEOMETRIES), limits: { prefill_chunk_tokens: 16 } });
  const session = await load(host, plan, {
    model: modelPath("llama-tied"),
    onNotice: (notice) => notices.push(notice),
  });
  const { tokens, record } = await session.generate(prompt, { ...GREEDY, maxTokens: 3 }).result;
  await session.dispose();
  expect(notices).toEqual([expect.stringContaining(`failed its test of ${feature}`)]);
  expect(record.devices[0].features).toEqual(ADAPTER_FEATURES.filter((name) => name !== feature));
  expect([tokens, buffers.size]).toEqual([greedy.slice(0, 3), 0]);
});

describe.each(["phi3", "qwen3_5_text"])("steps in flight on webgpu, for %s", (name) => {
  const expected = expectedOf(name);

  it("give the same bits, and leave a state that the next prompt can use after an early stop", async () => {
    const run = (steps_in_flight) =>
      withModel(
        familyPath(name),
        {
          ...onWebGpu({ ...SOFTWARE_GEOMETRIES, steps_in_flight }),
          limits: { prefill_chunk_tokens: 16, context_tokens: 64, kv_dtype: "f32" },
        },
        async (session) => {
          const whole = await session.generate(expected.prompt, { ...GREEDY, maxTokens: expected.greedy.length })
            .result;
          const before = session.counters;
          const reply = session.generate(expected.prompt, { ...GREEDY, maxTokens: 20, reuse: "none" });
          let read = 0;
          for await (const _ of reply) if (++read === 5) break;
          const stopped = await reply.result;
          const vain = session.counters.submits - before.submits - stopped.tokens.length;
          const all = [...expected.prompt, ...expected.greedy];
          const next = await session.generate(all, { ...GREEDY, maxTokens: 1, logits: true, reuse: "all" }).result;
          expect(relativeError(next.logits, expected.logits_after_greedy)).toBeLessThan(1e-4);
          expect(next.stats.cached_prompt_tokens).toBe(
            expected.prompt.length + stopped.tokens.length - 2 + steps_in_flight,
          );
          expect(await replay(nodeHost, next.record, {})).toMatchObject({
            matches: true,
            first_logits_difference: null,
          });
          return { vain, result: [whole.tokens, whole.record.logits, whole.stats.dispatches_per_token] };
        },
      );
    const [one, three] = [await run(1), await run(3)];
    expect(three.result).toEqual(one.result);
    expect(three.result[0]).toEqual(expected.greedy);
    expect(three.vain - one.vain).toBe(2);
  });
});

describe("with hardware geometries, a llama token on webgpu", () => {
  const model = editedModel("llama-tied", { "config.json": withKeys({ max_position_embeddings: 2048 }) });

  it.each([
    [512, 7],
    [2048, 8],
  ])("in a context of %i takes %i dispatches a layer plus 5, and reads back 12 bytes", (context_tokens, perLayer) =>
    withModel(
      model,
      { ...onWebGpu(HARDWARE_GEOMETRIES), limits: { context_tokens, prefill_chunk_tokens: 16 } },
      async (session) => {
        const before = session.counters;
        const { tokens, stats } = await session.generate(prompt, { ...GREEDY, maxTokens: greedy.length }).result;
        expect([tokens, stats.dispatches_per_token]).toEqual([greedy, 2 * perLayer + 5]);
        expect(session.counters.bytesRead - before.bytesRead).toBe(12 * greedy.length);
      },
    ),
  );

  it("reads every weight once", async () => {
    const plan = planFile(onWebGpu(HARDWARE_GEOMETRIES));
    const { kernels } = await planrunJson([
      "bench",
      plan,
      "--model",
      model,
      "--profile-kernels",
      "--prompt-tokens",
      "2",
      "--max-tokens",
      "2",
      "--runs",
      "1",
    ]);
    const operations = kernels
      .filter(({ phase, kind }) => phase === "decode" && kind === "linear")
      .reduce((sum, kernel) => sum + (kernel.operations_per_second * kernel.milliseconds) / 1000, 0);
    expect(Math.round(operations)).toBe(301 * 64 + 2 * (64 * (96 + 48 + 48 + 96) + 3 * 64 * 96));
  });
});

describe("an 8-bit cache", () => {
  it.each(DEVICES)("stays close to transformers on $backend", (device) =>
    withModel(
      modelPath("llama-tied"),
      { device, limits: { kv_dtype: "q8", prefill_chunk_tokens: 16 } },
      async (session) => {
        const result = await session.generate(prompt, { ...GREEDY, maxTokens: 4, logits: true }).result;
        expect(relativeError(result.logits, logits)).toBeLessThan(5e-2);
        expect(result.tokens).toEqual(greedy.slice(0, 4));
      },
    ),
  );

  it("takes a byte for each value, and four for each 32", async () => {
    const bytesWith = async (kv_dtype) =>
      (
        await planrunJson([
          "explain",
          planFile({ device: CPU, limits: { kv_dtype } }),
          "--model",
          modelPath("llama-tied"),
        ])
      ).memory.state_bytes;
    expect(((await bytesWith("f16")) - (await bytesWith("q8"))) / (2 * 2 * 2 * 160)).toBeCloseTo(2 * 24 - (24 + 4), 0);
  });
});
