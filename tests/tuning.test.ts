import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { LOGIT_TOLERANCE } from "../src/engine/measure.js";
import { candidatesFor } from "../src/engine/tuning/candidates.js";
import { tune } from "../src/engine/tuning/tune.js";
import { CPU_GEOMETRIES, HARDWARE_GEOMETRIES } from "../src/planner/geometries.js";
import { planrun, planrunJson } from "./support/cli.js";
import { CPU, profileOf, WEBGPU } from "./support/devices.js";
import {
  EXPECTED,
  GREEDY,
  modelPath,
  planFile,
  scratchFile,
  scratchFolder,
  withGeometries,
  withModel,
} from "./support/models.js";

const model = modelPath("llama-tied");
const { prompt, greedy } = EXPECTED["llama-tied"];

it.each([CPU, WEBGPU])(
  "bench --profile-kernels accounts for every dispatch on $backend, beside measured ceilings",
  async (device) => {
    const command = [
      "bench",
      planFile({ device, limits: { prefill_chunk_tokens: 16 } }),
      "--model",
      model,
      "--prompt-tokens",
      "20",
      "--max-tokens",
      "3",
      "--profile-kernels",
    ];
    const { kernels, ceilings, stats } = await planrunJson(command);
    const decode = kernels.filter(({ phase }) => phase === "decode");
    expect(decode.reduce((sum, { dispatches }) => sum + dispatches, 0)).toBe(stats.dispatches_per_token);
    const head = decode.find(({ weights }) => weights === "301x64 bf16");
    expect((head.bytes_per_second * head.milliseconds) / 1000).toBeCloseTo(301 * 64 * 2 + 4 * (64 + 301));
    expect(kernels.find(({ phase, kind }) => phase === "prefill" && kind === "attention").dispatches).toBe(4);
    for (const name of ["bytes_per_second", "float_operations_per_second"])
      expect(ceilings[name]).toSatisfy((rate) => rate > 0 && rate < 1e16);
    if (device === CPU) expect((await planrun(command)).stdout).toMatch(/\ndecode, [\d.]+ ms a token .*GB\/s +ceiling/);
  },
);

it.each([
  [{ sample_threads: 512 }, "prefill.sample_threads needs 512 threads"],
  [{ linear: { style: "tiled", threads_x: 32, threads_y: 4 } }, "prefill.linear needs 18432 bytes"],
])("validation refuses a profile whose geometry has %j", async (part, says) => {
  const geometries = { ...HARDWARE_GEOMETRIES, prefill: { ...HARDWARE_GEOMETRIES.prefill, ...part } };
  expect(await planrun(["validate", planFile(withGeometries(geometries))])).toMatchObject({
    status: 1,
    stdout: expect.stringContaining(says),
  });
});

describe("tune", () => {
  const command = (file) => [
    "tune",
    planFile({ device: CPU }),
    "--model",
    model,
    "--save-profile",
    file,
    "--prompt-tokens",
    "9",
    "--runs",
    "1",
  ];

  it("saves a profile, whose geometries a plan then runs and records", async () => {
    const device_profile = join(scratchFolder(), "tuned.json");
    const { geometries } = await planrunJson(command(device_profile));
    await withModel(model, { device: CPU, device_profile }, async (session) => {
      const { tokens, record } = await session.generate(prompt, { ...GREEDY, maxTokens: greedy.length }).result;
      expect([tokens, record.devices[0].geometries]).toEqual([greedy, geometries]);
    });
  });

  it("changes nothing else in a profile that exists, and leaves any other file alone", async () => {
    const devices = [profileOf(WEBGPU), profileOf(CPU, { memory_bytes: 5 })];
    const before = { description: "mine", profile_version: 1, host_memory_bytes: 7, devices };
    const file = scratchFile("machine.json", `\uFEFF${JSON.stringify(before)}\r\n`);
    const { geometries } = await planrunJson(command(file));
    expect(JSON.parse(readFileSync(file))).toEqual({ ...before, devices: [devices[0], { ...devices[1], geometries }] });
    const other = scratchFile("notes.json", "[1]");
    expect(await planrun(command(other))).toMatchObject({
      status: 1,
      stderr: expect.stringContaining("not a valid profile"),
    });
    expect(readFileSync(other, "utf8")).toBe("[1]");
  });

  it("takes the fastest candidate that is right and allowed", async () => {
    const milliseconds = { 4: 1, 6: 2, 8: 9, 12: 5, 16: 3 };
    const kernel = {
      kind: "linear",
      name: "linear",
      sections: [{ columns: 1, taps: [{ operand: 0 }], body: { values: [] } }],
      input: 0,
      operands: [{ format: "f32", rows: 1, columns: 1 }],
    };
    /** A stand-in for a device, on which tiles of 4 rows are 2% off, 6 do not fit, and 16 fail the known-answer test. */
    const sequenceOf = (columns) => ({
      variant: () => ({ dims: { rows: 4 } }),
      truncateFor() {},
      async step(_, __, ___, { onKernel }) {
        onKernel?.(kernel, milliseconds[columns], 1);
        return { logits: [columns === 4 ? 1.02 : 1] };
      },
    });
    const { geometries, changes } = await tune({
      ...{
        prompt: [1],
        decodeSteps: 0,
        runs: 2,
        flights: [],
        tolerance: LOGIT_TOLERANCE,
        multipliesRightly: async (_, { columns }) => columns !== 16,
        geometries: CPU_GEOMETRIES,
        candidates: candidatesFor(CPU),
      },
      baseline: sequenceOf(8),
      rebuild: async ({ prefill: { linear } }, use) =>
        linear.columns === 6 ? undefined : use(sequenceOf(linear.columns)),
    });
    expect(changes).toMatchObject([{ part: "prefill.linear", to: { columns: 12 }, speedup: 1.8 }]);
    expect(geometries).toEqual({ ...CPU_GEOMETRIES, prefill: { ...CPU_GEOMETRIES.prefill, linear: changes[0].to } });
  });
});
