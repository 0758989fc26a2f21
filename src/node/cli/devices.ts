import { deviceName, findDevice, type Profile } from "../../host/profile.js";
import { formatBytes } from "../../host/text.js";
import { thisMachine } from "../../validate/machine.js";
import { Chooser } from "../../validate/policy.js";
import { nodeHost } from "../host.js";
import { ProfileFile } from "./profile-file.js";
import { printJson } from "./terminal.js";

interface DevicesFlags {
  readonly json?: boolean;
  readonly saveProfile?: string;
  readonly memory?: number;
}

/** It owns what a device reports of itself. Geometries, memory and other devices are the user's. */
async function save(path: string, machine: Profile, memory: number | undefined): Promise<void> {
  const file = await ProfileFile.open(path, machine);
  for (const device of machine.devices) {
    const { description, capabilities, features, threads, limits } = device;
    const reported = {
      description,
      capabilities,
      features,
      threads,
      ...(memory !== undefined && { memory_bytes: memory }),
    };
    const limitNames = Object.keys({ ...findDevice(file.profile, device)?.limits, ...limits });
    file.set(device, [
      ...Object.entries(reported).map(([key, value]): [string[], unknown] => [[key], value]),
      ...limitNames.map((name): [string[], unknown] => [["limits", name], limits[name]]),
    ]);
  }
  await file.save();
  const { devices, host_memory_bytes: stated } = file.profile;
  for (const device of devices.filter((own) => !findDevice(machine, own)))
    console.error(`${path} keeps ${deviceName(device)}, which this machine lacks`);
  if (stated !== machine.host_memory_bytes)
    console.error(
      `${path} keeps its host memory of ${formatBytes(stated)}, and this machine has ${formatBytes(machine.host_memory_bytes)}`,
    );
}

export async function devicesCommand({ json, saveProfile, memory }: DevicesFlags): Promise<void> {
  const machine = await thisMachine(nodeHost, [{ backend: "auto" }]);
  const devices = machine.profile.devices.map((device) => ({ ...device, memory_bytes: memory ?? device.memory_bytes }));
  const profile = { ...machine.profile, devices };
  if (saveProfile !== undefined) await save(saveProfile, profile, memory);
  const unusable = machine.absences ?? [];
  if (json) {
    const listed = [
      ...devices.map((device) => ({ ...device, usable: true })),
      ...unusable.map((absence) => ({ ...absence, usable: false })),
    ];
    return printJson({ host_memory_bytes: profile.host_memory_bytes, devices: listed });
  }
  const chooser = new Chooser({}, machine.steering);
  for (const device of devices) {
    const blocker = chooser.blocker(device);
    console.log(`${deviceName(device).padEnd(20)}${device.description}${blocker ? ` (not for auto: ${blocker})` : ""}`);
  }
  for (const absence of unusable) console.log(`${deviceName(absence).padEnd(20)}unusable: ${absence.reason}`);
  for (const advice of new Set(unusable.flatMap((absence) => absence.advice ?? []))) console.log(`\n${advice}.`);
}
