import { readFileSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { expect, it } from "vitest";
import { runDoctor } from "../../src/engine/doctor/doctor.js";
import { deviceName, profileSchema } from "../../src/host/profile.js";
import { planrun, planrunJson } from "../support/cli.js";
import { WEBGPU } from "../support/devices.js";
import { scratchFolder } from "../support/models.js";
import { watchedHost } from "../support/watched-host.js";

it("doctor passes on webgpu and cpu, and adds their rates to a profile without losing what it states", async () => {
  const path = join(scratchFolder(), "profile.json");
  await planrun(["devices", "--save-profile", path, "--memory", "3GiB"]);
  writeFileSync(path, `// Ours.\n${readFileSync(path, "utf8")}`);
  const report = await planrunJson(["doctor", "--save-profile", path]);
  expect(report.checks.filter(({ ok }) => !ok)).toEqual([]);
  expect([report.ok, ...new Set(report.checks.map(({ device }) => device))]).toEqual([
    true,
    deviceName(WEBGPU),
    "cpu/cpu:0",
  ]);
  for (const own of [homedir(), process.cwd()]) expect(JSON.stringify(report)).not.toContain(own);

  const [comment, ...lines] = readFileSync(path, "utf8").split("\n");
  const measured = profileSchema.parse(JSON.parse(lines.join("\n"))).devices.filter(({ rates }) => rates);
  expect(comment).toBe("// Ours.");
  expect(measured.map(({ rates, memory_bytes }) => [rates, memory_bytes])).toEqual(
    report.devices.map(({ rates }) => [rates, 3 * 2 ** 30]),
  );
});

it("doctor names the kernels that a webgpu driver gets wrong or cannot compile, and goes on with the rest", async () => {
  const { host, buffers } = watchedHost({
    createShaderModule: ({ code, ...module }) => ({
      ...module,
      code: code.replaceAll("unpack4x8snorm", "unpack4x8unorm").replaceAll("tanh(", "tahn("),
    }),
  });
  const { ok, checks, devices } = await runDoctor(host, { device: WEBGPU });
  const failed = checks
    .filter((check) => !check.ok)
    .map(({ name, message }) => [name.replace(/,.*/, ""), message !== undefined]);
  expect(failed).toEqual(
    ["prefill", "decode"].flatMap((phase) => [
      [`${phase}: attention q8`, false],
      [`${phase}: activation functions`, true],
    ]),
  );
  expect([ok, devices[0].rates, buffers.size]).toEqual([false, undefined, 0]);
});

it.each([
  [["--device", "webgpu/gpu:7"], 1, "webgpu/gpu:7|hardware"],
  [["--device", "cuda"], 2, "no device"],
  [["--device", "reference"], 1, "checked against"],
  [["--save-profile", "package.json"], 1, "package.json"],
])("doctor %j is refused before any work", async (args, status, cause) => {
  expect(await planrun(["doctor", ...args])).toMatchObject({
    status,
    stdout: "",
    stderr: expect.stringMatching(cause),
  });
});
