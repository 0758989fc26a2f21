import { describe, expect, it } from "vitest";
import { hasOwnMemory } from "../src/host/profile.js";
import { loaderAdvice } from "../src/node/gpu.js";
import { validatePlan } from "../src/node/index.js";
import { formatDiagnostic } from "../src/plan/diagnostic.js";
import { planrun } from "./support/cli.js";
import { CPU, profileOf } from "./support/devices.js";
import { editedModel, modelPath, planFile, planOf, scratchFile } from "./support/models.js";

// Validation runs every stage that it can, and what it passes runs.

const GPU = { backend: "webgpu", device: "gpu:0" };
const model = modelPath("llama-tied");
const machine = (device, rest) => ({ profile_version: 1, host_memory_bytes: 2 ** 30, devices: [device], ...rest });
const profileFile = (...args) => scratchFile("profile.json", JSON.stringify(machine(...args)));
const SMALL = { limits: { device_memory_bytes: 1000 } };

async function verdict(keys, ...flags) {
  const { status, stdout } = await planrun(["validate", planFile(keys), "--format", "json", ...flags]);
  const { diagnostics, files } = JSON.parse(stdout);
  return { status, stages: files[0].stages, diagnostics, codes: diagnostics.map(({ code }) => code) };
}

describe("validate", () => {
  const CUDA = { backend: "cuda", device: "gpu:0" };

  it.each([
    [
      "a budget below the model",
      { model, ...SMALL },
      [],
      { status: 1, stages: ["structure", "model"], codes: ["over_budget"] },
    ],
    ["the same, by its text alone", { model, ...SMALL }, ["--structure-only"], { status: 0, stages: ["structure"] }],
    ["a plan with no model", { ...SMALL, device: CUDA }, [], { status: 0, stages: ["structure"] }],
    ["another engine's backend", { model, device: CUDA }, [], { status: 1, codes: ["unknown_backend"] }],
    ["the same, with a fallback", { model, device: CUDA, fallback: [CPU] }, [], { status: 0 }],
    [
      "2 bits",
      { weight_transformation: { mode: "affine", bits: 2, group_size: 32 } },
      ["--strict"],
      { status: 1, codes: ["few_bits"] },
    ],
    [
      "a model that cannot be had",
      { model: "./none" },
      [],
      { status: 1, diagnostics: [{ hint: expect.stringMatching(/planrun.lock.*--structure-only/) }] },
    ],
  ])("judges %s", async (_, keys, flags, expected) => expect(await verdict(keys, ...flags)).toMatchObject(expected));

  it("checks each profile, and names the one that refuses", async () => {
    const [small, large] = [1000, 2 ** 30].map((memory_bytes) => profileFile(profileOf(GPU, { memory_bytes })));
    expect(await verdict({ model, device: GPU }, "--profile", small, "--profile", large)).toMatchObject({
      status: 1,
      diagnostics: [{ code: "over_budget", message: expect.stringContaining(small) }],
    });
  });

  it("checks each policy", async () => {
    const flags = ["a", "b"].flatMap((key) => [
      "--policy",
      scratchFile("policy.json", JSON.stringify({ required: [key] })),
    ]);
    expect((await verdict({}, ...flags)).codes).toEqual(["policy_violation", "policy_violation"]);
  });
});

it("no flag is dropped for being repeated", async () => {
  expect(await planrun(["generate", planFile({ model }), "--prompt", "a", "--prompt", "b"])).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("more than once"),
  });
});

it("init goes to no fewer than 4 bits, however little memory there is", async () => {
  const bits = [];
  for (const memory of ["400KiB", "200KiB", "100KiB", "70KiB", "50KiB"]) {
    const { stdout } = await planrun([
      "init",
      "--model",
      model,
      "--memory",
      memory,
      "--profile",
      "plans/profiles/cpu.json",
    ]);
    bits.push(Number(/bits: (\d)/.exec(stdout)?.[1] ?? 16));
  }
  expect(Math.min(...bits)).toBe(4);
});

const codesOf = (keys, options) =>
  validatePlan(planOf(keys), options)
    .catch((error) => error)
    .then(({ diagnostics }) => diagnostics.map(({ severity, code }) => `${severity} ${code}`));

it.each([
  ["error over_budget", SMALL, {}],
  ["error context_too_short", { limits: { context_tokens: 1 } }, {}],
  ["error model_corrupt", {}, { "tokenizer.json": (bytes) => bytes.subarray(0, 3000) }],
  ["error model_unsupported", {}, { "chat_template.jinja": "{% for" }],
  ["error model_unsupported", { generation: { chat_template: "{% if %}" } }, {}],
  ["error no_tokenizer", { generation: { stop: "x" } }, { "tokenizer.json": null }],
  ["warning template_fails", {}, { "chat_template.jinja": "" }],
  ["warning template_fails", {}, { "chat_template.jinja": "{{ raise_exception('no') }}" }],
])("validatePlan checks the plan's own model: %s for %j", async (expected, keys, edits) => {
  const plan = { ...keys, model: editedModel("llama-tied", edits) };
  expect([await codesOf(plan), await codesOf(plan, { model: false })]).toEqual([[expected], []]);
});

it.each([
  [{ shared_memory: true }, ["error over_budget"]],
  [{ description: "apple metal-3, Apple M2" }, ["error over_budget"]],
  [{ description: "apple metal-3, Apple M2", shared_memory: false }, []],
  [{}, []],
])("counts a GPU with %j against the host's memory: %j", async (keys, expected) => {
  const limits = { context_tokens: 128, batch: 64, prefill_chunk_tokens: 8 };
  expect(
    await codesOf(
      { model, device: GPU, limits },
      { profile: machine(profileOf(GPU, keys), { host_memory_bytes: 2 ** 20 }) },
    ),
  ).toEqual(expected);
});

it.each([
  ["intel gen-12lp, Intel(R) Iris(R) Xe Graphics", false],
  ["intel intel-r-arc-tm-graphics-mtl-, Intel open-source Mesa driver", false],
  ["amd amd-radeon-780m-radv-phoenix-, radv", false],
  ["amd amd-radeon-tm-graphics, D3D12 driver", false],
  ["qualcomm adreno-7xx", false],
  ["intel intel-r-arc-tm-a770-graphics, D3D12 driver", true],
  ["intel xe-2hpg", true],
  ["amd amd-radeon-rx-7900-xtx, radv", true],
  ["nvidia nvidia-geforce-rtx-4090, NVIDIA: 560.35", true],
])("%s has memory of its own: %s", (description, expected) => {
  expect(hasOwnMemory({ ...GPU, description })).toBe(expected);
});

it("refuses a disk cache for a browser", async () => {
  const keys = { device: GPU, prepared_checkpoint_cache: { directory: "a", max_bytes: 1 } };
  const codes = (runtime) => codesOf(keys, { profile: machine(profileOf(GPU), { runtime }) });
  expect([await codes("browser"), await codes("node")]).toEqual([["error node_only"], []]);
});

it("prints a message's indented lines as lines, and no other control character", () => {
  const found = {
    file: "a",
    line: 1,
    column: 1,
    severity: "error",
    code: "x",
    message: "it has:\n  Foo\nb: valid\x1b",
  };
  expect(formatDiagnostic(found)).toBe("a:1:1: error[x]: it has:\n  Foo\uFFFDb: valid\uFFFD");
});

it.each([
  ["darwin", "macOS 26"],
  ["win32", "Visual C++"],
  ["linux", "glibc 2.34"],
])("says what Dawn needs on %s when it does not load", (platform, says) => {
  expect(loaderAdvice(new Error("dlopen"), platform)).toContain(says);
});
