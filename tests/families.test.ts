import { readdirSync } from "node:fs";
import { describe, it } from "vitest";
import { DEVICES } from "./support/devices.js";
import { expectedOf, expectTransformers, familyPath } from "./support/families.js";

const FILES = readdirSync(familyPath(""));

describe.each(DEVICES)("on $backend", (device) => {
  it.each(FILES)("%s matches transformers", (file) =>
    expectTransformers(familyPath(file), expectedOf(file), { device, limits: { kv_dtype: "f32" } }, 1e-4),
  );
});
