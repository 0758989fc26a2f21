import { truncateSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { load } from "../src/engine/load.js";
import { nodeHost } from "../src/node/host.js";
import { REFERENCE, WEBGPU } from "./support/devices.js";
import { EXPECTED, editedModel, GREEDY, modelPath, planOf } from "./support/models.js";
import { watchedHost } from "./support/watched-host.js";

const model = modelPath("gpt2");
const { prompt, greedy } = EXPECTED.gpt2;
const options = { ...GREEDY, maxTokens: greedy.length };

it("a lost device rejects with the reason, leaves no buffer, and the next load works", async () => {
  const { host, devices, buffers } = watchedHost();
  const session = await load(host, planOf({ device: WEBGPU }), { model });
  const read = async () => {
    for await (const _ of session.generate(prompt, options)) devices[0].destroy();
  };
  await expect(read()).rejects.toMatchObject({ code: "device_lost", message: expect.stringContaining("destroyed") });
  await expect(session.generate(prompt).result).rejects.toMatchObject({ code: "device_lost" });
  expect(buffers.size).toBeGreaterThan(0);
  await session.dispose();
  expect(buffers.size).toBe(0);

  const next = await load(host, planOf({ device: WEBGPU }), { model });
  expect((await next.generate(prompt, options).result).tokens).toEqual(greedy);
  await next.dispose();
  expect(buffers.size).toBe(0);
});

it("a dropped command buffer fails the call, and never returns old data", async () => {
  const { host, buffers } = watchedHost();
  const session = await load(host, planOf({ device: WEBGPU }), { model });
  await session.generate(prompt, options).result;
  [...buffers].find(({ label }) => label === "weight.0").destroy();
  await expect(session.generate(prompt, options).result).rejects.toMatchObject({
    code: "device_error",
    message: expect.stringContaining("weight.0"),
  });
  await session.dispose();
});

it.each([
  ["compile_failed", { createShaderModule: (descriptor) => ({ ...descriptor, code: "not WGSL" }) }],
  [
    "out_of_memory",
    { createBuffer: (descriptor) => (descriptor.label === "arena.0" ? { ...descriptor, size: 2 ** 40 } : descriptor) },
  ],
])("%s at load goes to the fallback, and without one is the error", async (code, sabotage) => {
  const { host, buffers } = watchedHost(sabotage);
  const reported = [];
  const session = await load(host, planOf({ device: WEBGPU, fallback: [REFERENCE] }), {
    model,
    onFallback: (fallback) => reported.push(fallback),
  });
  const result = await session.generate(prompt, options).result;
  await session.dispose();
  expect(result).toMatchObject({
    tokens: greedy,
    device: REFERENCE,
    fallbacks: [{ ...WEBGPU, reason: expect.stringContaining("the device failed") }],
  });
  expect(reported).toEqual(result.fallbacks);
  await expect(load(host, planOf({ device: WEBGPU }), { model })).rejects.toMatchObject({ code });
  expect(buffers.size).toBe(0);
});

it("an aborted load rejects with the reason, and frees the device", async () => {
  const { host, buffers, devices } = watchedHost();
  const controller = new AbortController();
  const loading = load(host, planOf({ device: WEBGPU, fallback: [REFERENCE] }), {
    model,
    signal: controller.signal,
    onProgress: () => controller.abort("stop"),
  });
  await expect(loading).rejects.toBe("stop");
  expect([devices.length, buffers.size]).toEqual([1, 0]);
});

it("a checkpoint that is cut during the load is an error", async () => {
  const copy = editedModel("gpt2", {});
  const onProgress = () => truncateSync(join(copy, "model.safetensors"), 100);
  await expect(load(nodeHost, planOf(), { model: copy, onProgress })).rejects.toThrow(
    "changed while it was being read",
  );
});
