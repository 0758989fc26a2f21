import { readdirSync } from "node:fs";
import { describe, it } from "vitest";
import { HARDWARE_PROFILE, WEBGPU } from "../support/devices.js";
import { expectedOf, expectTransformers, familyPath } from "../support/families.js";
import { scratchFile } from "../support/models.js";

describe.each([
  ["its own", {}],
  ["hardware", { device_profile: scratchFile("hardware.json", JSON.stringify(HARDWARE_PROFILE)) }],
])("on webgpu with %s geometries", (_, keys) => {
  it.each(readdirSync(familyPath("")))("%s matches transformers", (file) =>
    expectTransformers(
      familyPath(file),
      expectedOf(file),
      { device: WEBGPU, ...keys, limits: { kv_dtype: "f32" } },
      1e-4,
    ),
  );
});
