// All that there is to learn from one GPU, in one JSON report: doctor's checks and rates, races against llama.cpp's Vulkan
// backend, the time of each kernel, and what tune would change. A step that fails is recorded, and the rest go on.
//
//   node bench/gpu/report.mjs [--out FILE] [--only PATTERN of the steps' names] [--software]
//
// --software rehearses it on lavapipe, with a small model.
import { spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { contestTable, runContest } from "../contest.mjs";
import { benchModel } from "../models.mjs";

/** No step starts after this, so that the whole takes at most eight minutes on a GPU that runs the models well. */
const LAST_START_SECONDS = 390;

const { out, only, software } = parseArgs({
  options: {
    out: { type: "string", default: "gpu-report.json" },
    only: { type: "string", default: "" },
    software: { type: "boolean", default: false },
  },
}).values;

const { device, selector, models, race, sizes } = software
  ? {
      device: "lavapipe",
      selector: "webgpu/software:0",
      models: ["135M-Q4_0"],
      race: { depth: 0, rounds: 1 },
      sizes: [16, 4, 1],
    }
  : {
      device: "gpu",
      selector: "webgpu/gpu:0",
      models: ["1B-Q4_K_M", "8B-Q4_K_M"],
      race: { depth: 2048, rounds: 3 },
      sizes: [512, 16, 3],
    };
const [promptTokens, newTokens, runs] = sizes.map(String);

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const plan = here(`../plans/${device}.yaml`);
const folder = mkdtempSync(join(tmpdir(), "planrun-report-"));
const profile = join(folder, "profile.json");

/** doctor prints its report even when a check fails. */
function planrun(...args) {
  const { stdout, stderr } = spawnSync(process.execPath, [here("../../dist/bin/planrun.js"), ...args, "--json"], {
    encoding: "utf8",
  });
  if (!stdout) throw new Error(stderr.trim());
  return JSON.parse(stdout);
}

const onModel = async (command, model, ...args) =>
  planrun(command, plan, "--model", await benchModel(model), "--prompt-tokens", promptTokens, "--runs", runs, ...args);

const STEPS = {
  doctor() {
    const result = planrun("doctor", "--device", selector, "--save-profile", profile);
    const failed = result.checks.filter(({ ok }) => !ok);
    console.log(`${result.devices[0].description}: ${failed.length} of ${result.checks.length} checks failed`);
    if (failed.length > 0) process.exitCode = 1;
    return { ...result, profile: JSON.parse(readFileSync(profile, "utf8")) };
  },
  ...Object.fromEntries(
    models.map((model) => [
      `race ${model}`,
      async () => {
        const result = await runContest({ device, model, peer: "llama-cpp", ...race });
        console.log(contestTable(result));
        return result;
      },
    ]),
  ),
  [`kernels ${models.at(-1)}`]: () => onModel("bench", models.at(-1), "--max-tokens", newTokens, "--profile-kernels"),
  [`tune ${models[0]}`]: () => onModel("tune", models[0], "--save-profile", profile),
};

const report = { host: `${cpus().length} x ${cpus()[0].model}`, software_adapter: software, steps: {} };
for (const [name, step] of Object.entries(STEPS).filter(([name]) => new RegExp(only).test(name))) {
  const started = process.uptime();
  console.log(`\n${name}, at ${started.toFixed(0)} s`);
  try {
    if (started > LAST_START_SECONDS) throw new Error(`no time was left; run it with --only "${name}"`);
    report.steps[name] = { result: await step(), seconds: process.uptime() - started };
  } catch (error) {
    console.log(`failed: ${error.message}`);
    report.steps[name] = { error: error.message };
    process.exitCode = 1;
  }
  writeFileSync(out, `${JSON.stringify(report, null, 2)}\n`);
}
rmSync(folder, { recursive: true });
console.log(`\n${out} has the report, after ${process.uptime().toFixed(0)} s`);
