import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { ExecutionPlan, loadModel, validatePlan } from "../src/node/index.js";
import { modelPath, scratchTree } from "./support/models.js";

const BASE = `schema_version: 4
device: { backend: cpu, device: "cpu:0" }
fallback: [{ backend: reference, device: "cpu:0" }]
weight_transformation: { mode: affine, bits: 4, group_size: 32 }
limits: { context_tokens: 64, kv_dtype: f32 }
`;
const parse = (text, files = { "base.yaml": BASE }) => ExecutionPlan.parse(text, { base: scratchTree(files) });
const faultsOf = (files) => validatePlan(join(scratchTree(files), "plan.yaml")).catch(({ diagnostics }) => diagnostics);

it("merges maps, and replaces lists, nulls and maps whose mode changes", () => {
  const merged = parse(
    "extends: base.yaml\nweight_transformation: { bits: 8 }\nfallback: []\nlimits: { kv_dtype: null, threads: 1 }",
  ).toJSON();
  expect(merged.weight_transformation).toEqual({ mode: "affine", bits: 8, group_size: 32 });
  expect([merged.extends, merged.fallback, merged.limits]).toEqual([
    undefined,
    undefined,
    { context_tokens: 64, threads: 1 },
  ]);
  expect(parse("extends: base.yaml\nweight_transformation: { mode: mx_fp4 }").weightTransformation).toEqual({
    mode: "mx_fp4",
  });
});

it("has the digest of the resolved plan, through several bases and versions", () => {
  const files = {
    "a/mid.json": '{ "extends": "../base.yaml", "schema_version": 2, "max_mapped_shards": 9 }',
    "base.yaml": `\uFEFF${BASE}`,
  };
  expect(parse("extends: a/mid.json", files).digest()).toBe(
    ExecutionPlan.parse(`${BASE}max_cached_shards: 9`).digest(),
  );
});

it("resolves a base's paths against the base, and leaves a hub id alone", async () => {
  const folder = scratchTree({
    "tiers/small/plan.yaml": "extends: ../../base.yaml",
    "base.yaml": `${BASE}model: models/tiny`,
    "models/.keep": "",
  });
  symlinkSync(modelPath("gpt2"), join(folder, "models/tiny"));
  const session = await loadModel(join(folder, "tiers/small/plan.yaml"));
  await session.dispose();
  expect(session.contextTokens).toBe(64);
  const hub = parse("extends: a/base.yaml", {
    "a/base.yaml": `${BASE}model: acme/tiny\ndevice_profile: gpu.json`,
  }).toJSON();
  expect([hub.model, hub.device_profile]).toEqual(["acme/tiny", "./a/gpu.json"]);
});

it("points into the file that set the value", async () => {
  const plan = "extends: base.yaml\nweight_transformation: { group_size: 5 }\nresidency: { mode: layerwise_host }";
  const faults = await faultsOf({ "plan.yaml": plan, "base.yaml": BASE.replace("bits: 4", "bits: 9") });
  expect(faults.map(({ file, line, path }) => `${file.split("/").at(-1)}:${line} ${path}`)).toEqual([
    "plan.yaml:2 /weight_transformation/group_size",
    "plan.yaml:3 /residency/device_layer_window",
    "base.yaml:4 /weight_transformation/bits",
  ]);
});

it.each([
  ["forms a cycle", { "plan.yaml": "extends: plan.yaml" }],
  ["forms a cycle", { "plan.yaml": "extends: a.yaml", "a.yaml": "extends: ./b.yaml", "b.yaml": "extends: a.yaml" }],
  ["there is no such file", { "plan.yaml": "extends: gone.yaml" }],
  ["is not a map", { "plan.yaml": "extends: a.yaml", "a.yaml": "[1]" }],
  [
    "deeper than 16",
    Object.fromEntries(Array.from({ length: 20 }, (_, n) => [n ? `${n}.yaml` : "plan.yaml", `extends: ${n + 1}.yaml`])),
  ],
])("refuses a base that %s", async (says, files) => {
  expect(await faultsOf(files)).toMatchObject([
    { code: "extends_invalid", line: 1, column: 10, message: expect.stringContaining(says) },
  ]);
});
