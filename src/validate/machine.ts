import type { Host } from "../host/host.js";
import { type DeviceProfile, type DeviceSpec, findDevice, PROFILE_VERSION, type Profile } from "../host/profile.js";

/** A profile, and for this machine's, how to get the GPU adapter that it may lack. */
export interface Machine {
  readonly profile: Profile;
  readonly advice?: string;
}

const REFERENCE_DEVICE: DeviceProfile = {
  backend: "reference",
  device: "cpu:0",
  description: "plain loops, for tests",
  capabilities: { exact_completion: true },
  features: [],
  limits: {},
};

/**
 * This machine. Drivers are slow to start, so with `wanted` they are asked only if one of those devices is WebGPU's.
 * `stated` adds what a machine cannot report: tuned geometries and the size of its memory.
 */
export async function thisMachine(host: Host, wanted?: readonly DeviceSpec[], stated?: Profile): Promise<Machine> {
  const gpus = !wanted || wanted.some(({ backend }) => backend === "webgpu") ? await host.gpus() : undefined;
  const devices = [...(gpus?.adapters.map(({ profile }) => profile) ?? []), REFERENCE_DEVICE].map((device) => {
    const saved = stated && findDevice(stated, device);
    return saved
      ? {
          ...device,
          geometries: saved.geometries,
          memory_bytes: saved.memory_bytes,
          reserved_bytes: saved.reserved_bytes,
        }
      : device;
  });
  return {
    profile: { profile_version: PROFILE_VERSION, host_memory_bytes: host.memoryBytes, devices },
    advice: gpus?.advice,
  };
}
