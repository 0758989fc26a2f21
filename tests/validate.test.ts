import { describe, expect, it } from "vitest";
import { openSession, planExecution, validatePlan } from "../src/node/index.js";
import { regionBytes, stepsOf } from "../src/planner/program.js";
import { profileOf } from "./support/devices.js";
import { modelPath, planOf, scratchFile } from "./support/models.js";

const GPU = { backend: "webgpu", device: "gpu:0" };
const SOFTWARE = { backend: "webgpu", device: "software:0" };
const machine = (...devices) => ({ profile_version: 1, host_memory_bytes: 2 ** 30, devices });
const profile = machine(profileOf(GPU));
const model = modelPath("llama-tied");

const refusal = (keys, options) =>
  validatePlan(planOf({ device: GPU, ...keys }), { profile, ...options }).then(
    () => [],
    (error) => error.diagnostics,
  );

describe("the device stage", () => {
  it.each([
    [{ device: { backend: "mlx", device: "metal:0" } }, "unknown_backend"],
    [{ device: SOFTWARE }, "device_absent"],
    [{ device: { backend: "webgpu", device: "gpu0" }, fallback: [GPU] }, "unknown_device"],
    [{ required_device_capabilities: { collectives: true } }, "capability_missing"],
    [{ topology: { data: 2 } }, "capability_missing"],
    [{ required_device_capabilities: { features: ["subgroups"] } }, "feature_missing"],
    [{ required_device_capabilities: { limits: { maxBufferSize: 1 } } }, "limit_unmet"],
    [{ compile: { arena_alignment: 64 } }, "limit_unmet"],
  ])("refuses %j", async (keys, code) => {
    expect((await refusal(keys)).filter(({ severity }) => severity === "error").map((found) => found.code)).toEqual([
      code,
    ]);
  });

  it("passes on a fallback with a warning, but not against the plan's own profile", async () => {
    const keys = { device: SOFTWARE, fallback: [GPU] };
    const validated = await validatePlan(planOf(keys), { profile });
    expect(validated).toMatchObject({
      device: GPU,
      stages: ["structure", "device"],
      diagnostics: [{ code: "device_skipped", path: "/device" }],
    });
    const device_profile = scratchFile("machine.json", JSON.stringify(profile));
    expect(await refusal({ ...keys, device_profile }, { profile: undefined })).toMatchObject([
      { code: "device_absent" },
    ]);
  });

  it("names what is wrong with a profile", async () => {
    await expect(validatePlan(planOf(), { profile: { ...profile, devices: [{}] } })).rejects.toThrow(
      "devices[0].backend is required",
    );
    expect(await refusal({ device_profile: "absent.json" }, { profile: undefined })).toMatchObject([
      { path: "/device_profile" },
    ]);
  });
});

describe("the model stage and the planner", () => {
  const programOf = async (keys, name = model) =>
    planExecution(await validatePlan(planOf({ device: GPU, ...keys }), { profile, model: name }));

  it("plans with no device, as plain JSON, and the same each time", async () => {
    const program = await programOf({});
    expect(JSON.parse(JSON.stringify(program))).toStrictEqual(await programOf({}));
    expect(program.variants.map(({ phase, dims }) => [phase, dims.rows])).toEqual([
      ["prefill", 160],
      ["decode", 1],
    ]);
  });

  it.each(["llama-tied", "llama-biased"])(
    "fuses %s to 7 dispatches a layer plus 5, turning no fusion down",
    async (name) => {
      const { variants, kernels } = await programOf({ compile: { assert_fusion_clean: true } }, modelPath(name));
      for (const variant of variants) {
        expect(variant.segments).toHaveLength(1);
        expect(stepsOf(variant)).toHaveLength(7 * 2 + 5);
        const ofLayer = (layer) =>
          stepsOf(variant)
            .filter(({ block }) => block.startsWith(`layers.${layer}.`))
            .map(({ kernel }) => kernel);
        expect(ofLayer(1)).toEqual(ofLayer(0));
      }
      expect(kernels.filter(({ name }) => name.includes("rope"))[0].sections.map(({ taps }) => taps.length)).toEqual([
        2, 2, 2,
      ]);
    },
  );

  it("honours the compile keys", async () => {
    expect(stepsOf((await programOf({ compile: { fusion: false } })).variants[1]).length).toBeGreaterThan(50);
    const { lifetimes } = (await programOf({ compile: { arena_alignment: 4096 } })).variants[1];
    expect(new Set(lifetimes.map(({ offset }) => offset % 4096))).toEqual(new Set([0]));
    const narrow = machine(profileOf(GPU, { limits: { maxStorageBuffersPerShaderStage: 6 } }));
    expect(await refusal({ compile: { assert_fusion_clean: true } }, { profile: narrow, model })).toMatchObject([
      { message: expect.stringContaining("bindings") },
    ]);
  });

  it("refuses a budget that is one byte short, and says what would do", async () => {
    const needed = regionBytes(await programOf({}));
    expect(await refusal({ limits: { device_memory_bytes: needed } }, { model })).toEqual([]);
    const [found] = await refusal({ limits: { device_memory_bytes: needed - 1 } }, { model });
    expect(found).toMatchObject({
      code: "over_budget",
      path: "/limits/device_memory_bytes",
      message: expect.stringContaining(`${needed} bytes`),
    });
    const small = machine(profileOf(GPU, { memory_bytes: needed, reserved_bytes: 1 }), profileOf(SOFTWARE));
    expect(
      (await validatePlan(planOf({ device: GPU, fallback: [SOFTWARE] }), { profile: small, model })).device,
    ).toEqual(SOFTWARE);
  });

  it("refuses a context beyond the model's, and state beyond a binding", async () => {
    expect(await refusal({ limits: { context_tokens: 161 } }, { model })).toMatchObject([{ code: "context_too_long" }]);
    const tiny = machine(profileOf(GPU, { limits: { maxStorageBufferBindingSize: 8192 } }));
    expect(await refusal({}, { model, profile: tiny })).toMatchObject([
      { code: "does_not_fit", hint: "lower limits.context_tokens, or limits.kv_pool_tokens" },
    ]);
  });

  it("checks host memory, inspected names and the plan's chat template", async () => {
    const keys = { inspect: ["layers.2", "layer.1.mlp"], generation: { chat_template: "{% if %}" } };
    expect((await refusal(keys, { model })).map(({ path }) => path)).toEqual([
      "/inspect/0",
      "/inspect/1",
      "/generation/chat_template",
    ]);
    expect(await refusal({ limits: { host_memory_bytes: 100 } }, { model })).toMatchObject([
      { code: "over_budget", path: "/limits/host_memory_bytes" },
    ]);
    expect(await refusal({}, { model, profile: { ...profile, host_memory_bytes: 100 } })).toMatchObject([
      { code: "over_budget", path: "/device" },
    ]);
  });

  it("takes only what validation returned", async () => {
    const forged = { ...(await validatePlan(planOf({ device: GPU }), { profile, model })) };
    expect(() => planExecution(forged)).toThrow("has not been validated");
    await expect(openSession(forged, model)).rejects.toThrow("has not been validated");
  });
});
