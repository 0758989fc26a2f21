import { spawn } from "node:child_process";
import { readdirSync, readFileSync, readlinkSync } from "node:fs";
import { expect, it } from "vitest";
import { CLI, planrunJson } from "../support/cli.js";
import { CPU, REFERENCE, WEBGPU } from "../support/devices.js";
import { planFile } from "../support/models.js";
import { relativeError } from "../support/numbers.js";
import { checkpoint, fromDisk, leastFor } from "../support/residency.js";

/** An f32 Llama of 4.4 GiB. */
const model = checkpoint({ layers: 28, hidden: 2048, mlp: 4096, heads: 16, vocabulary: 4001 }, { shards: 7 });
const argsFor = (keys) => [
  "generate",
  planFile({ model, limits: { context_tokens: 64 }, ...keys }),
  "--tokens",
  "5,900,4000",
  "--max-tokens",
  "2",
  "--logits",
];

/** Runs the command, and watches it from outside: its peak resident memory, and the most shards that it has open. */
function watched(args) {
  const child = spawn(process.execPath, [CLI, ...args]);
  const seen = { peakBytes: 0, openFiles: 0, text: "" };
  child.stdout.on("data", (text) => {
    seen.text += text;
  });
  const timer = setInterval(() => {
    try {
      const folder = `/proc/${child.pid}`;
      // Stopped, so that the descriptors are all of one moment.
      child.kill("SIGSTOP");
      if (!/State:\s+T/.test(readFileSync(`${folder}/status`, "utf8"))) return;
      seen.peakBytes = 1024 * /VmHWM:\s+(\d+)/.exec(readFileSync(`${folder}/status`, "utf8"))[1];
      const open = readdirSync(`${folder}/fd`).filter((name) =>
        readlinkSync(`${folder}/fd/${name}`).endsWith(".safetensors"),
      );
      seen.openFiles = Math.max(seen.openFiles, open.length);
      child.kill("SIGCONT");
    } catch {
      child.kill("SIGCONT");
    }
  }, 5);
  return new Promise((done) =>
    child.on("close", () => done(clearInterval(timer) ?? { ...seen, ...JSON.parse(seen.text) })),
  );
}

it.each([CPU, WEBGPU])("it streams on $backend in under 1 GB, with at most two files open", async (device) => {
  const residency = fromDisk(await leastFor(model, { device, residency: fromDisk(1) }));
  const { peakBytes, openFiles, logits } = await watched(argsFor({ device, residency, max_cached_shards: 2 }));
  console.log(`${device.backend}: a peak of ${peakBytes} bytes`);
  expect(peakBytes).toSatisfy((bytes) => bytes > 3e8 && bytes < 1e9);
  expect(openFiles).toBeOneOf([1, 2]);
  expect(relativeError(logits, (await planrunJson(argsFor({ device: CPU }))).logits)).toBeLessThanOrEqual(
    device === CPU ? 0 : 1e-3,
  );
});

it("a model with more than 4 GiB of weights runs on cpu, and equals the reference", async () => {
  const run = (device) => planrunJson(argsFor({ device }));
  const [actual, expected] = [await run(CPU), await run(REFERENCE)];
  expect(actual.stats.device_weight_peak_bytes).toBeGreaterThan(2 ** 32);
  expect(relativeError(actual.logits, expected.logits)).toBeLessThan(1e-3);
  expect(actual.tokens).toEqual(expected.tokens);
});
