import { readFileSync } from "node:fs";
import Ajv from "ajv";
import { describe, expect, it } from "vitest";
import { parseByteSize } from "../src/host/byte-size.js";
import { nodeHost } from "../src/node/host.js";
import { ExecutionPlan } from "../src/node/index.js";
import { planFrom } from "../src/plan/files.js";
import { scratchFile } from "./support/models.js";

const HEAD = 'schema_version: 4\ndevice: { backend: webgpu, device: "gpu:0" }\n';
const DEVICE = { backend: "webgpu", device: "gpu:0" };

function diagnosticsOf(text) {
  try {
    return ExecutionPlan.parse(text).validateStructure();
  } catch (error) {
    expect(error.code).toBe("plan_invalid");
    return error.diagnostics;
  }
}
const summary = (text) =>
  diagnosticsOf(text).map(({ line, column, severity, code, path }) => `${line}:${column} ${severity} ${code} ${path}`);

const EVERY_KEY = `${HEAD}
$schema: ../schemas/plan.schema.json
model: { source: acme/tiny, revision: v1, file: model.safetensors }
fallback: [{ backend: auto, device: fastest }]
device_profile: machine.json
device_policy: { allow: [webgpu], deny: [reference], prefer: ["webgpu/gpu:0"], strategy: benchmark }
topology: { tensor: 2 }
rank_devices: [{ backend: webgpu, device: "gpu:0" }, { backend: webgpu, device: "gpu:1" }]
residency: { mode: dense_disk_stream, device_budget_bytes: 1.5GB, host_budget_bytes: 512 MiB, host_lookahead: 2, background_queue: 1 }
weight_transformation: { mode: affine, bits: 6, group_size: 96 }
max_cached_shards: null
expert_cache: { scratch_bytes: 2 KiB, prefill_bank_bytes: 1 KiB, eviction_policy: least_frequently_used }
drafting: { mode: embedded, max_draft_tokens: 3 }
prediction_source: heads
prepared_checkpoint_cache: { directory: cache, max_bytes: 1 GiB }
required_device_capabilities: { features: [shader-f16], limits: { maxBufferSize: 1024 } }
required_session_capabilities: { persistent_cache: true }
limits: { context_tokens: 64, batch: 2, kv_dtype: q8, device_memory_bytes: 1 GiB, host_memory_bytes: 0, threads: 2, dims: { n: 3 } }
generation: { temperature: 0.5, top_k: 3, top_p: 0.9, min_p: 0.1, stop: ["no"], seed: 1, template_variables: { a: null } }
compile: { fusion: false, mode: aot, cache_directory: programs }
inspect: [head]
`;

describe("structure", () => {
  it("takes every key, and round-trips through JSON and YAML", () => {
    const plan = ExecutionPlan.parse(EVERY_KEY);
    expect(plan.validateStructure()).toEqual([]);
    expect(plan.residency).toMatchObject({ device_budget_bytes: 1_500_000_000, host_budget_bytes: 536_870_912 });
    expect(plan.maxCachedShards).toBe(4);
    expect(plan.toJSON().generation.template_variables).toEqual({ a: null });
    for (const text of [JSON.stringify(plan), plan.toYAML()])
      expect(ExecutionPlan.parse(text).toJSON()).toEqual(plan.toJSON());
  });

  it.each([
    ["Topology: {}", "3:1 error unknown_key /Topology", 'did you mean "topology"?'],
    ["topology: { tensor: 0 }", "3:21 error invalid_value /topology/tensor", "must be at least 1, but is 0"],
    ["topology: { data: 1.5 }", "3:19 error invalid_type /topology/data", "must be a whole number"],
    ["topology: { data: 9007199254740993 }", "3:19 error invalid_value /topology/data", "beyond 2^53"],
    [
      "residency: { mode: Fully_Resident }",
      "3:20 error invalid_value /residency/mode",
      'did you mean "fully_resident"?',
    ],
    ["residency: { mode: layerwise_host }", "3:1 error missing_key /residency/device_layer_window", "is required"],
    ["residency: { mode: fully_resident, window: 2 }", "3:36 error unknown_key /residency/window", "allowed: mode"],
    [
      "weight_transformation: { mode: affine, bits: 7, group_size: 32 }",
      "3:46 error invalid_value /weight_transformation/bits",
      "2, 3, 4, 5, 6 or 8",
    ],
    [
      "weight_transformation: { mode: affine, bits: 4, group_size: 48 }",
      "3:61 error invalid_value /weight_transformation/group_size",
      "multiple of 32",
    ],
    ["limits: { device_memory_bytes: 5 Gb }", "3:32 error invalid_value /limits/device_memory_bytes", '"512 MiB"'],
    [
      "limits: { device_memory_bytes: -1 }",
      "3:32 error invalid_value /limits/device_memory_bytes",
      "whole number of bytes",
    ],
    ["model: { source: a/b, revison: v1 }", "3:23 error unknown_key /model/revison", 'did you mean "revision"?'],
    [
      'fallback: [{ backend: webgpu, device: " " }]',
      "3:39 error invalid_value /fallback/0/device",
      "must not be blank",
    ],
    ["generation: { temperature: .nan }", "3:28 error invalid_type /generation/temperature", "but is NaN"],
    [
      "expert_cache: { scratch_bytes: 1, prefill_bank_bytes: 2 }",
      "3:55 error conflict /expert_cache/prefill_bank_bytes",
      "must not exceed",
    ],
    ["prediction_source: heads", "3:20 error conflict /prediction_source", "needs drafting mode embedded"],
    ["rank_devices: []", "3:1 error conflict /rank_devices", "has 1 ranks"],
    ["compile: { arena_alignment: 300 }", "3:29 error invalid_value /compile/arena_alignment", "power of two"],
    ["paged_state: {}", "3:1 error unsupported_key /paged_state", "known but unsupported"],
    ["__proto__: {}", "3:1 error unknown_key /__proto__", "unknown key"],
    ["device: x", "3:1 error repeated_key ", '"device" is repeated'],
    ["---\na: 1", "3:1 error several_documents ", "one YAML document"],
    ["limits:\n\tbatch: 1", "4:1 error syntax ", "Tabs"],
    [
      "residency: { mode: dense_disk_stream, device_budget_bytes: 1, host_budget_bytes: 0, host_lookahead: 1, background_queue: 0 }",
      "3:101 error conflict /residency/host_lookahead",
      "must be 0",
    ],
    [
      "drafting: { mode: embedded, max_draft_tokens: 1, adaptive_lookahead: true }",
      "3:70 warning no_effect /drafting/adaptive_lookahead",
      "without lookahead",
    ],
    [
      "drafting: { mode: external, model: a, max_draft_tokens: 1, lookahead: true }",
      "3:71 warning no_effect /drafting/lookahead",
      "its own device",
    ],
    ['fallback: [{ backend: mlx, device: "metal:0" }]', "3:23 warning unknown_backend /fallback/0/backend", '"mlx"'],
  ])("%s", (line, where, says) => {
    expect(summary(HEAD + line)).toEqual([where]);
    const [{ message, hint }] = diagnosticsOf(HEAD + line);
    expect(`${message} ${hint}`).toContain(says);
  });

  it("reports every fault at once, across keys and rules", () => {
    expect(summary("schema_version: 9\ntopology: { data: 0 }\nprediction_source: x\nextra: 1")).toEqual([
      "1:1 error missing_key /device",
      "1:17 error unknown_version /schema_version",
      "2:19 error invalid_value /topology/data",
      "3:20 error conflict /prediction_source",
      "4:1 error unknown_key /extra",
    ]);
  });

  it.each([
    ["nothing", "# only a comment\n", "empty_file"],
    ["a list", "- 1", "invalid_type"],
    ["deep nesting", "[".repeat(500_000), "too_deep"],
    ["more than 1 MiB", `${HEAD}#${"x".repeat(2 ** 20)}`, "too_large"],
    ["a cycle of aliases", `${HEAD}generation: { template_variables: &a { b: *a } }`, "too_deep"],
    [
      "an alias bomb",
      Array.from({ length: 12 }, (_, n) => `a${n}: &a${n} [${n ? `*a${n - 1},`.repeat(9) : 1}]`).join("\n"),
      "syntax",
    ],
  ])("refuses %s", (_, text, code) => expect(diagnosticsOf(text).map((diagnostic) => diagnostic.code)).toEqual([code]));

  it("shows at most 100 faults, each with a short piece of its line", () => {
    const found = diagnosticsOf(
      JSON.stringify({ schema_version: 4, device: DEVICE, ...Array.from({ length: 30_000 }, () => 1) }),
    );
    expect(found.filter(({ code }) => code === "too_many_faults")).toMatchObject([
      { message: "29900 more faults are not shown" },
    ]);
    expect([found.length, Math.max(...found.map(({ excerpt }) => excerpt.text.length))]).toEqual([101, 160]);
  });

  it("points into the anchor that a merge key took a value from", () => {
    const text = "schema_version: 4\ndevice: &d { backend: cpu, device: 7 }\nfallback: [{ <<: *d }]";
    expect(summary(text)).toEqual([
      "2:36 error invalid_type /device/device",
      "2:36 error invalid_type /fallback/0/device",
    ]);
  });

  it("migrates version 2 with a warning, and points at the old keys", () => {
    const old = `${HEAD.replace("4", "2")}max_mapped_shards: 7\nrequired_capabilities: { transfers: true, persistent_cache: true }\n`;
    const plan = ExecutionPlan.parse(old);
    expect(summary(old)).toEqual(["1:17 warning old_version /schema_version"]);
    expect([plan.schemaVersion, plan.maxCachedShards, plan.requiredDeviceCapabilities.transfers]).toEqual([4, 7, true]);
    expect(plan.requiredSessionCapabilities.persistent_cache).toBe(true);
    expect(summary(old.replace("7", "0"))).toContain("3:20 error invalid_value /max_mapped_shards");
  });

  it("reads sizes exactly", () => {
    expect(["4.35 kB", "2.5GiB", "7 B", "1 TB", "9999999 TiB", "1 M"].map(parseByteSize)).toEqual([
      4350,
      2684354560,
      7,
      1e12,
      undefined,
      undefined,
    ]);
  });
});

describe("files as people save them", () => {
  const clean = `${HEAD}fallback: [{ backend: webgpu, device: "gpu:1" }]\ngeneration: { stop: "é//" }\n`;
  const json = JSON.stringify(ExecutionPlan.parse(clean), null, "\t");
  it.each([
    ["a BOM and CRLF", `\uFEFF${clean.replaceAll("\n", "\r\n")}`],
    ["UTF-16 LE", Buffer.from(`\uFEFF${clean}`, "utf16le")],
    ["UTF-16 BE", Buffer.from(`\uFEFF${clean}`, "utf16le").swap16()],
    ["document markers", `---\n${clean}...\n`],
    [
      "anchors and a merge key",
      clean.replace("device: {", "device: &d {").replace("[{ backend: webgpu,", "[{ <<: *d,"),
    ],
    ["JSON with tabs and comments", `// a plan\n${json.replace("{", "{ /* it's\n fine */")}`],
  ])("reads %s like a clean file", (_, content) => {
    expect(planFrom(nodeHost.disk, scratchFile("plan", content)).toJSON()).toEqual(JSON.parse(json));
  });

  it("names a file that is missing or is not text", () => {
    expect(() => planFrom(nodeHost.disk, "absent.yaml")).toThrow("absent.yaml cannot be read: there is no such file");
    expect(() => planFrom(nodeHost.disk, scratchFile("plan", Buffer.of(0x61, 0xe9, 0x61)))).toThrow(
      "not UTF-8 or UTF-16",
    );
  });

  it("names a space that is not one", () =>
    expect(diagnosticsOf(clean.replace(": 4", ":\u00a04"))[0].hint).toContain("U+00A0"));
});

describe("ExecutionPlan", () => {
  const base = ExecutionPlan.fullyResident(DEVICE);

  it.each([
    ["device", { backend: "reference", device: "cpu:0" }],
    ["topology", { tensor: 2, pipeline: 1, expert: 3, data: 1 }],
    ["residency", { mode: "layerwise_host", device_layer_window: 2 }],
    ["weightTransformation", { mode: "mx_fp4" }],
    ["maxCachedShards", 9],
    ["expertCache", { eviction_policy: "least_frequently_used" }],
    ["drafting", { mode: "prompt_lookup", max_draft_tokens: 4 }],
    ["requiredDeviceCapabilities", { exact_completion: false, transfers: true, collectives: false }],
    [
      "requiredSessionCapabilities",
      { persistent_cache: true, output_observation: false, activation_inspection: false },
    ],
  ])("changes %s in a copy", (name, value) => {
    const changed = base[`with${name[0].toUpperCase()}${name.slice(1)}`](value);
    expect(changed[name]).toEqual(value);
    expect(base[name]).not.toEqual(value);
    expect(changed.equals(base)).toBe(false);
  });

  it("has a digest that layout and spelt-out defaults do not change", () => {
    const spelt = ExecutionPlan.parse(`limits: { batch: 1 }\n$schema: x\n${HEAD}topology: null`);
    expect(spelt.equals(base)).toBe(true);
    expect(spelt.digest()).toBe("5731a6ca71a4ddf94136305aac66204d85f5747976451e57bfe13739923d8a1b");
  });

  it("cannot be changed through a getter", () =>
    expect(() => Object.assign(base.topology, { tensor: 2 })).toThrow(TypeError));

  it("holds an invalid value, and then passes no check", () => {
    const bad = base.withMaxCachedShards(0);
    for (const found of [bad.validateStructure(), bad.validateDeviceCapabilities({ exact_completion: true })]) {
      expect(found).toMatchObject([{ path: "/max_cached_shards", severity: "error" }]);
    }
  });

  it("counts an unknown capability as missing, and requires what the plan implies", () => {
    const paths = (found) => found.map(({ path }) => path);
    const plan = ExecutionPlan.parse(EVERY_KEY).withDrafting({ mode: "embedded", max_draft_tokens: 1 });
    const root = "/required_device_capabilities";
    expect(paths(plan.validateDeviceCapabilities({}))).toEqual([
      `${root}/exact_completion`,
      "/topology",
      `${root}/features/0`,
      `${root}/limits/maxBufferSize`,
    ]);
    const enough = {
      exact_completion: true,
      collectives: true,
      features: ["shader-f16"],
      limits: { maxBufferSize: 1024 },
    };
    expect(plan.validateDeviceCapabilities(enough)).toEqual([]);
    expect(plan.validateDeviceCapabilities({ ...enough, limits: { maxBufferSize: 1023 } })).toHaveLength(1);
    expect(paths(plan.validateSessionCapabilities({ persistent_cache: true }))).toEqual(["/inspect"]);
    const apart = base.withDrafting({
      mode: "external",
      model: "a",
      max_draft_tokens: 1,
      placement: { mode: "device", device: { ...DEVICE, device: "gpu:1" } },
    });
    expect(apart.validateDeviceCapabilities(enough)[0].message).toContain("transfers");
  });
});

it("the published schema accepts a plan with every key, and refuses faulty ones", async () => {
  const { parse } = await import("yaml");
  const accepts = new Ajv({ strict: false }).compile(JSON.parse(readFileSync("schemas/plan.schema.json", "utf8")));
  expect(accepts(parse(EVERY_KEY))).toBe(true);
  for (const line of ["extra: 1", "topology: { data: 0 }", "limits: { device_memory_bytes: 5 Gb }"])
    expect(accepts(parse(HEAD + line))).toBe(false);
});
