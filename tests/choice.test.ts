import { describe, expect, it, vi } from "vitest";
import { load } from "../src/engine/tasks/load.js";
import { validatePlan } from "../src/node/index.js";
import { planrun, planrunJson } from "./support/cli.js";
import { CPU, profileOf, REFERENCE, WEBGPU } from "./support/devices.js";
import { editedModel, modelPath, planFile, planOf, withKeys, withModel } from "./support/models.js";
import { watchedHost } from "./support/watched-host.js";

const AUTO = { backend: "auto", device: "fastest" };
const GPU = { backend: "webgpu", device: "gpu:0" };
const SOFTWARE = { backend: "webgpu", device: "software:0" };
const model = modelPath("gpt2");
const profileWith = (cpu = {}) => ({
  profile_version: 1,
  host_memory_bytes: 2 ** 30,
  devices: [
    profileOf(REFERENCE),
    profileOf(SOFTWARE),
    profileOf(CPU, { threads: 2, ...cpu }),
    profileOf(GPU, { features: ["subgroups"] }),
  ],
});

describe("backend auto, against a profile", () => {
  const chosen = async (keys, options = {}) =>
    (await validatePlan(planOf({ device: AUTO, ...keys }), { profile: profileWith(), ...options })).device;

  it.each([
    [undefined, GPU],
    [{ deny: ["webgpu/gpu:0"] }, CPU],
    [{ deny: ["webgpu/gpu:0", "cpu"] }, SOFTWARE],
    [{ prefer: ["webgpu/gpu:7", "webgpu/software:0", "cpu"] }, SOFTWARE],
    [{ prefer: ["reference"] }, GPU],
    [{ allow: ["reference"] }, REFERENCE],
  ])("follows the policy %j", async (device_policy, device) => expect(await chosen({ device_policy })).toEqual(device));

  it("weighs the model's work, the device's memory and the plan's requirements", async () => {
    expect(await chosen({}, { model })).toEqual(CPU);
    expect(await chosen({}, { model, profile: profileWith({ memory_bytes: 1000 }) })).toEqual(GPU);
    expect(await chosen({ required_device_capabilities: { features: ["subgroups"] } }, { model })).toEqual(GPU);
    const heavy = editedModel("llama-tied", { "config.json": withKeys({ max_position_embeddings: 100_000 }) });
    expect(await chosen({ limits: { context_tokens: 100_000 } }, { model: heavy })).toEqual(GPU);
  });

  it("gives every device's reason when none will do", async () => {
    const { message } = await chosen({ device_policy: { deny: ["cpu", "webgpu"] } }).catch((error) => error);
    expect(message).toMatch(
      /reference\/cpu:0: .*allowed by name[\s\S]*software:0: the policy denies it[\s\S]*cpu\/cpu:0[\s\S]*gpu:0/,
    );
  });

  it("ignores this machine's environment", async () => {
    vi.stubEnv("PLANRUN_DEVICE", "cpu");
    expect(await chosen({})).toEqual(GPU);
  });
});

describe("backend auto, on this machine", () => {
  const run = (keys) =>
    withModel(model, { device: AUTO, ...keys }, async ({ device, fallbacks }) => [
      device,
      ...fallbacks.map(({ device }) => device),
    ]);

  it.each([
    [{}, [CPU]],
    [{ PLANRUN_DEVICE: "reference" }, [REFERENCE]],
    [{ PLANRUN_DEVICE_CHAIN: "webgpu/gpu:9, cpu" }, [CPU, "gpu:9"]],
    [{ PLANRUN_DEVICES: "reference,cpu", PLANRUN_DENY_DEVICES: "cpu" }, [REFERENCE]],
    [{ PLANRUN_DEVICES: "reference,cpu", PLANRUN_PREFER_DEVICES: "reference" }, [REFERENCE]],
  ])("is steered by %j", async (env, expected) => {
    for (const [name, value] of Object.entries(env)) vi.stubEnv(name, value);
    expect(await run({})).toEqual(expected);
  });

  it("the environment overrides neither a named device nor a policy's denial", async () => {
    vi.stubEnv("PLANRUN_DEVICE", "reference");
    vi.stubEnv("PLANRUN_DENY_DEVICES", "cpu");
    expect(await run({ device: CPU })).toEqual([CPU]);
    await expect(run({ device_policy: { deny: ["reference"] } })).rejects.toThrow("the policy denies it");
  });

  it("takes a preferred webgpu adapter, a software one too", async () => {
    expect(await run({ device_policy: { prefer: [`webgpu/${WEBGPU.device}`] } })).toEqual([WEBGPU]);
  });

  describe("with the benchmark strategy, and a webgpu adapter,", () => {
    const long = editedModel("llama-tied", { "config.json": withKeys({ max_position_embeddings: 4096 }) });

    /** The cost model goes by an adapter's name and description, so those are set here, whatever this machine has. */
    async function noticesWith(description, keys, sabotage) {
      const { host } = watchedHost(sabotage);
      const adapter = (await host.gpus()).adapters.find(({ profile }) => profile.device === WEBGPU.device);
      const adapters = [{ ...adapter, profile: { ...adapter.profile, ...SOFTWARE, description } }];
      const notices = [];
      const session = await load(
        { ...host, gpus: async () => ({ adapters, advice: "" }) },
        planOf({ device: AUTO, device_policy: { strategy: "benchmark" }, ...keys }),
        { model: long, onNotice: (notice) => notices.push(notice) },
      );
      await session.dispose();
      return [notices, session.device];
    }

    it("measures it and cpu, and takes the quicker", async () => {
      const weight_transformation = { mode: "affine", bits: 4, group_size: 32 };
      const [notices, { backend, device }] = await noticesWith("lavapipe", { weight_transformation });
      expect(notices).toEqual([expect.stringMatching(/^measured \S+ [\d.]+ ms, \S+ [\d.]+ ms$/)]);
      expect(notices[0]).toContain(`measured ${backend}/${device} `);
    });

    it("does not measure one that is hopeless", async () =>
      expect(await noticesWith("SwiftShader")).toEqual([[], CPU]));

    it("passes over one whose norms are 3% off", async () => {
      const spoil = (module) => ({ ...module, code: module.code.replaceAll("inverseSqrt(", "1.03 * inverseSqrt(") });
      expect(await noticesWith("lavapipe", {}, { createShaderModule: spoil })).toEqual([
        [expect.stringMatching(/webgpu\S+ [\d.]+ ms \(its logits differ\)/)],
        CPU,
      ]);
    });
  });
});

it.each([
  ["a device", { device: { backend: "cpu", device: "cpu0" }, fallback: [CPU] }, {}, 'did you mean "cpu:0"'],
  ["a backend", { device: { backend: "webgup", device: "gpu:0" }, fallback: [CPU] }, {}, 'did you mean "webgpu"'],
  ["a variable", { device: AUTO }, { PLANRUN_DENY_DEVICES: "cpu/cpu:1" }, 'PLANRUN_DENY_DEVICES names "cpu/cpu:1"'],
])("%s that is misspelt is an error that lists the real ones", async (_, keys, env, says) => {
  const { status, stderr } = await planrun(["generate", planFile({ model, ...keys }), "--tokens", "1"], { env });
  expect([status, stderr]).toEqual([1, expect.stringContaining(says)]);
  expect(stderr).toMatch(/present: .*cpu\/cpu:0, reference\/cpu:0/);
});

it("checks a policy's entries, and warns of keys that the chain gives no effect", () => {
  expect(() => planOf({ device: AUTO, device_policy: { deny: ["cup"] } })).toThrow(
    /"cup" is no backend or device[\s\S]*allowed: webgpu/,
  );
  const paths = planOf({ device: GPU, device_policy: {}, limits: { threads: 2 } })
    .validateStructure()
    .map(({ code, path }) => `${code} ${path}`);
  expect(paths).toEqual(["no_effect /device_policy", "no_effect /limits/threads"]);
});

it("devices lists what is unusable, and why", async () => {
  const { devices } = await planrunJson(["devices", "--memory", "2GiB"], { env: { VK_DRIVER_FILES: "/absent.json" } });
  expect(devices).toContainEqual(expect.objectContaining({ ...CPU, usable: true, memory_bytes: 2 ** 31 }));
  expect(devices).toContainEqual(
    expect.objectContaining({ ...SOFTWARE, usable: false, reason: "this machine has no software WebGPU adapter" }),
  );
});
