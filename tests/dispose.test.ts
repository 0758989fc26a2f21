import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { CPU, WEBGPU } from "./support/devices.js";
import { modelPath, planText } from "./support/models.js";

/** Prints the process's threads and descriptors after each cycle. Dawn ends a device's threads when it is collected. */
const CYCLES = `
  import { readdirSync } from "node:fs";
  import { setTimeout } from "node:timers/promises";
  import { ExecutionPlan, loadModel } from "planrun";

  async function cycle() {
    const session = await loadModel(ExecutionPlan.parse(process.argv[1]));
    await session.generate("a", { maxTokens: 1, jsonSchema: { type: "object" } }).result;
    await session.dispose();
  }
  for (let count = 0; count < 20; count++) {
    await cycle();
    for (const _ of [1, 2]) await setTimeout(30, gc());
    console.log(readdirSync("/proc/self/task").length, readdirSync("/proc/self/fd").length);
  }`;

it.runIf(process.platform === "linux").each([CPU, WEBGPU])(
  "twenty loads on $backend leave threads and descriptors level",
  async (device) => {
    const plan = planText({ model: modelPath("llama-tied"), device });
    const { stdout } = await promisify(execFile)(process.execPath, [
      "--expose-gc",
      "--input-type=module",
      "-e",
      CYCLES,
      plan,
    ]);
    const counts = stdout.trim().split("\n");
    expect([counts.length, counts.at(-1)]).toEqual([20, counts[1]]);
  },
);
