import { execFileSync, spawnSync } from "node:child_process";

const webGpuDevices = () =>
  JSON.parse(
    execFileSync(process.execPath, ["dist/node/cli/main.js", "devices", "--json"], { encoding: "utf8" }),
  ).devices.filter(({ backend }) => backend === "webgpu");

/** Builds the package, which the CLI tests run, and finds the WebGPU device to test on: the first that there is. */
export default function setup() {
  execFileSync(process.execPath, ["scripts/build.mjs"], { stdio: "inherit" });
  let [device] = webGpuDevices();
  if (!device && process.platform === "linux") {
    spawnSync("bash", ["scripts/install-drivers.sh", "lavapipe"], { stdio: "inherit" });
    [device] = webGpuDevices();
  }
  if (!device) throw new Error("there is no WebGPU adapter to test on, and no software driver could be installed");
  console.log(`WebGPU tests run on ${device.device}: ${device.description}`);
  process.env.PLANRUN_TEST_ADAPTER = device.device;
}
