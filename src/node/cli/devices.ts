import { PlanrunError } from "../../host/errors.js";
import { deviceName } from "../../host/profile.js";
import { thisMachine } from "../../validate/machine.js";
import { reasonOf, writeAtomically } from "../files.js";
import { nodeHost } from "../host.js";
import { printJson } from "./terminal.js";

export async function devicesCommand({ json, saveProfile }: { json?: boolean; saveProfile?: string }): Promise<void> {
  const { profile, advice } = await thisMachine(nodeHost);
  if (saveProfile !== undefined) {
    await writeAtomically(saveProfile, `${JSON.stringify(profile, null, 2)}\n`).catch((cause) => {
      throw new PlanrunError("file_unreadable", `${saveProfile} cannot be written: ${reasonOf(cause)}`, { cause });
    });
  }
  if (json) return printJson(profile);
  for (const device of profile.devices) console.log(`${deviceName(device).padEnd(20)}${device.description}`);
  if (!profile.devices.some(({ backend }) => backend === "webgpu"))
    console.error(`There is no WebGPU adapter. ${advice}.`);
}
