import { execFileSync, spawnSync } from "node:child_process";

function firstAdapter() {
  const listing = execFileSync(process.execPath, ["dist/bin/planrun.js", "devices", "--json"], { encoding: "utf8" });
  return JSON.parse(listing).devices.find(({ backend, usable }) => backend === "webgpu" && usable);
}

/** Builds the package, which the CLI tests run, and finds the WebGPU adapter to test on, installing one if it must. */
export default function setup() {
  execFileSync(process.execPath, ["scripts/build.mjs"], { stdio: "inherit" });
  let adapter = firstAdapter();
  for (const driver of process.platform === "linux" && !process.env.VK_DRIVER_FILES
    ? ["lavapipe", "swiftshader"]
    : []) {
    if (adapter) break;
    spawnSync("bash", ["scripts/install-drivers.sh", driver], { stdio: "inherit", timeout: 180_000 });
    adapter = firstAdapter();
  }
  if (!adapter && process.env.CI)
    throw new Error("there is no WebGPU adapter, and CI never skips the tests that need one");
  if (adapter) console.log(`WebGPU tests run on ${adapter.device}: ${adapter.description}`);
  process.env.PLANRUN_TEST_ADAPTER = adapter?.device ?? "";
  process.env.PLANRUN_TEST_FEATURES = adapter?.features.join() ?? "";
  process.env.PLANRUN_TEST_MATRIX = JSON.stringify(adapter?.subgroup_matrix ?? {});
}
