import { execFile } from "node:child_process";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { driversFolder } from "../../src/node/vulkan.js";
import { HARDWARE_GEOMETRIES, SOFTWARE_GEOMETRIES } from "../../src/planner/geometries.js";

/** Firefox's WebGPU is wgpu, which has a shader compiler of its own. Deno has it too, and can run it on lavapipe. */
const DENO = ["exec", "--yes", "deno@2.9.6", "--", "run", "--no-config", "--unstable-webgpu", "--allow-read"];

it.each(Object.entries({ hardware: HARDWARE_GEOMETRIES, software: SOFTWARE_GEOMETRIES }))(
  "every kernel of the %s geometries equals the reference on wgpu's webgpu",
  async (_, geometries) => {
    const [libraries, manifests] = ["lib", "share/vulkan/icd.d"].map((path) => join(driversFolder(), "lavapipe", path));
    const env = {
      ...process.env,
      LD_LIBRARY_PATH: libraries,
      VK_DRIVER_FILES: join(manifests, readdirSync(manifests)[0]),
    };
    const { stdout } = await promisify(execFile)(
      "npm",
      [...DENO, "tests/support/wgpu-doctor.mjs", JSON.stringify(geometries)],
      { env },
    );
    const { checks, devices } = JSON.parse(stdout);
    expect(checks.filter(({ ok }) => !ok)).toEqual([]);
    expect([checks.length > 50, devices[0].geometries]).toEqual([true, geometries]);
  },
);
