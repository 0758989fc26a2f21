import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { planrun, planrunJson } from "./support/cli.js";
import { REFERENCE, WEBGPU } from "./support/devices.js";
import {
  EXPECTED,
  editedModel,
  modelPath,
  planFile,
  planText,
  scratchFile,
  scratchFolder,
  scratchTree,
  withKeys,
} from "./support/models.js";
import { relativeError } from "./support/numbers.js";

const model = modelPath("llama-tied");
const plan = planFile({ model });
const ABSENT = { backend: "webgpu", device: "gpu:9" };

describe("generate", () => {
  it("prints one JSON document, and reports a fallback to webgpu there and on stderr", async () => {
    const { prompt, greedy, logits } = EXPECTED.gpt2;
    const args = [
      "--model",
      modelPath("gpt2"),
      "--tokens",
      prompt.join(),
      "--max-tokens",
      "12",
      "--temperature",
      "0",
      "--ignore-eos",
      "--json",
      "--logits",
    ];
    const { status, stdout, stderr } = await planrun([
      "generate",
      planFile({ device: ABSENT, fallback: [WEBGPU] }),
      ...args,
    ]);
    const result = JSON.parse(stdout);
    expect(status).toBe(0);
    expect(result).toMatchObject({
      text: "",
      prompt_tokens: prompt,
      tokens: greedy,
      finish_reason: "length",
      device: WEBGPU,
      fallbacks: [ABSENT],
    });
    expect(relativeError(result.logits, logits)).toBeLessThan(3e-3);
    expect(result.stats.decode_tokens_per_second).toBeGreaterThan(0);
    expect(stderr).toBe(
      `falling back from webgpu/gpu:9: ${result.fallbacks[0].reason}\nrunning on webgpu/${WEBGPU.device}\n`,
    );
  });

  it("streams the text that --json gives, and finds a model beside its plan", async () => {
    const folder = scratchFolder();
    cpSync(model, join(folder, "my model"), { recursive: true });
    writeFileSync(join(folder, "plan.yaml"), planText({ model: "my model" }));
    const args = [
      "generate",
      join(folder, "plan.yaml"),
      "--chat",
      "hello",
      "--max-tokens",
      "9",
      "--top-p",
      "0.9",
      "--seed",
      "3",
    ];
    expect(await planrun(args)).toEqual({ status: 0, stdout: `${(await planrunJson(args)).text}\n`, stderr: "" });
  });

  it("ends cleanly on webgpu when it is interrupted, or when its reader leaves", async () => {
    const long = editedModel("llama-tied", { "config.json": withKeys({ max_position_embeddings: 4096 }) });
    const args = [
      "generate",
      planFile({ model: long, device: WEBGPU }),
      "--prompt",
      "the",
      "--ignore-eos",
      "--temperature",
      "5",
      "--seed",
      "1",
    ];
    expect(await planrun(args, { onOutput: (child) => child.kill("SIGINT") })).toMatchObject({
      status: 130,
      stderr: "",
    });
    const record = scratchFile("run.json", "");
    expect(await planrun([...args, "--record", record], { onOutput: (child) => child.stdout.destroy() })).toMatchObject(
      {
        status: 0,
        stderr: "",
      },
    );
    expect(JSON.parse(readFileSync(record)).finish_reason).toBe("cancelled");
  });
});

it("chat answers each line in the light of those before", async () => {
  const chat = async (input) => (await planrun(["chat", plan, "--max-tokens", "6", "--ignore-eos"], { input })).stdout;
  const { text } = await planrunJson(["generate", plan, "--chat", "the plan", "--max-tokens", "6", "--ignore-eos"]);
  expect(await chat("the plan\n/clear\n\nthe plan\n/exit\nmore\n")).toBe(`${text}\n${text}\n`);
  const twice = await chat("the plan\nthe plan\n");
  expect(twice.startsWith(`${text}\n`) && twice.length > text.length + 2 && twice !== `${text}\n${text}\n`).toBe(true);
});

it("bench gives medians of warm runs that reuse no prompt", async () => {
  const { device, stats, runs } = await planrunJson(["bench", plan, "--prompt-tokens", "20", "--max-tokens", "4"]);
  expect([device, stats.cached_prompt_tokens, stats.dispatches_per_token]).toEqual([REFERENCE, 0, 19]);
  expect(stats.decode_tokens_per_second).toBe(runs.decode.toSorted((a, b) => a - b)[1]);
});

it("validate reports on every file, and says which stages ran", async () => {
  const profile = join(scratchFolder(), "machine.json");
  await planrun(["devices", "--save-profile", profile]);
  const bad = scratchFile("bad.yaml", "schema_version: 4\ndevice: { backend: webgpu }\n");
  const { status, stdout } = await planrun([
    "validate",
    bad,
    plan,
    "--profile",
    profile,
    "--with-model",
    "--format",
    "json",
  ]);
  expect(status).toBe(1);
  expect(JSON.parse(stdout)).toMatchObject({
    valid: false,
    diagnostics: [{ file: bad, line: 2, column: 1, path: "/device/device", severity: "error", code: "missing_key" }],
    files: [{ valid: false }, { valid: true, stages: ["structure", "device", "model"] }],
  });
  const foreign = planFile({ device: { backend: "mlx", device: "metal:0" } });
  const statuses = await Promise.all(
    [[], ["--strict"], ["--profile", "local"]].map(
      async (flags) => (await planrun(["validate", foreign, ...flags])).status,
    ),
  );
  expect(statuses).toEqual([0, 1, 1]);
});

it.each([
  [2, "give one of", ["generate", plan]],
  [2, "cannot be used with", ["generate", plan, "--prompt", "a", "--tokens", "1"]],
  [2, "--top-p must be at most 1", ["generate", plan, "--prompt", "a", "--top-p", "3"]],
  [2, "whole numbers", ["generate", plan, "--tokens", "1,x"]],
  [2, "unknown command", ["generat"]],
  [1, "no such file", ["generate", "absent.yaml", "--prompt", "a"]],
  [1, "names no model", ["generate", planFile(), "--prompt", "a"]],
  [1, "out of range", ["generate", plan, "--tokens", "1,9999"]],
  [1, "the context of 160", ["generate", plan, "--prompt", "é".repeat(200)]],
  [1, "no tokenizer.json", ["generate", plan, "--model", modelPath("gpt2"), "--prompt", "a"]],
  [
    1,
    "embedded",
    ["generate", planFile({ model, drafting: { mode: "embedded", max_draft_tokens: 1 } }), "--prompt", "a"],
  ],
  [1, "do not fit the context", ["bench", plan, "--prompt-tokens", "150"]],
])("exits %i with no stack trace: %s", async (status, says, args) => {
  const result = await planrun(args);
  expect(result).toMatchObject({ status, stdout: "", stderr: expect.stringContaining(says) });
  expect(result.stderr).not.toMatch(/^\s+at /m);
});

it("shows the stack with --debug", async () => {
  expect((await planrun(["generate", plan, "--tokens", "9999", "--debug"])).stderr).toMatch(/^\s+at /m);
});

it("says how to get an adapter when there is none", async () => {
  const env = { VK_DRIVER_FILES: join(scratchFolder(), "none.json") };
  const result = await planrun(
    ["generate", planFile({ model, device: { backend: "webgpu", device: "software:0" } }), "--prompt", "a"],
    { env },
  );
  expect(result).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/no software WebGPU adapter[\s\S]*(install-drivers\.sh|driver)/),
  });
});

it("the import check catches a later folder and Node in the core", () => {
  const source = scratchFolder();
  mkdirSync(join(source, "plan"));
  writeFileSync(join(source, "plan/a.ts"), 'import { b } from "../engine/b.js";\nawait import("node:fs");\n');
  expect(() => execFileSync(process.execPath, ["scripts/check-imports.mjs", source], { stdio: "pipe" })).toThrow(
    /later folder[\s\S]*node:fs/,
  );
});

it("the import check catches a cycle of sub-folders that is no cycle of files", () => {
  const source = scratchTree({
    "plan/one/a.ts": 'import { b } from "../two/b.js";',
    "plan/two/c.ts": 'import { d } from "../one/d.js";',
  });
  expect(() => execFileSync(process.execPath, ["scripts/check-imports.mjs", source], { stdio: "pipe" })).toThrow(
    /a cycle: plan.one > plan.two > plan.one/,
  );
});
