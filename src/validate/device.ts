import { type DeviceProfile, type DeviceSpec, deviceName, findDevice } from "../host/profile.js";
import { quote, suggest } from "../host/text.js";
import { missingDeviceCapabilities } from "../plan/capabilities.js";
import { type Finding, fault } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";
import { BACKENDS, type PlacedDevice } from "../plan/structure.js";
import { targetOf } from "../planner/target.js";
import type { Machine } from "./machine.js";

const DEVICE_NAMES: Record<string, { pattern: RegExp; allowed: string[] }> = {
  webgpu: { pattern: /^(gpu|software):(0|[1-9]\d*)$/, allowed: ["gpu:0", "software:0"] },
  reference: { pattern: /^cpu:0$/, allowed: ["cpu:0"] },
};

/** A name that no machine could have. It is a slip, so no fallback excuses it. */
export function misspeltDevice({ spec: { backend, device }, path }: PlacedDevice): Finding[] {
  if (!BACKENDS.includes(backend) || DEVICE_NAMES[backend].pattern.test(device)) return [];
  return [
    fault(
      "unknown_device",
      [...path, "device"],
      `the backend ${backend} has no device ${quote(device)}`,
      suggest(device, DEVICE_NAMES[backend].allowed),
    ),
  ];
}

function absence({ backend, device }: DeviceSpec, { profile, advice }: Machine): [message: string, hint: string] {
  const present = `present: ${profile.devices.map(deviceName).join(", ") || "none"}`;
  if (advice === undefined || backend !== "webgpu") return [`the profile has no device ${backend}/${device}`, present];
  const kind = device.startsWith("gpu:") ? "hardware" : "software";
  return [`this machine has no ${kind} WebGPU adapter ${device}`, `${present}. ${advice}`];
}

/** Stage 2 for one device of the chain. `profile` is there if the device is. */
export function checkDevice(
  plan: PlanData,
  { spec, path }: PlacedDevice,
  machine: Machine,
): { profile?: DeviceProfile; findings: Finding[] } {
  if (!BACKENDS.includes(spec.backend)) {
    return {
      findings: [
        fault(
          "unknown_backend",
          [...path, "backend"],
          `planrun has no backend ${quote(spec.backend)}`,
          suggest(spec.backend, BACKENDS),
        ),
      ],
    };
  }
  const profile = findDevice(machine.profile, spec);
  if (!profile) return { findings: [fault("device_absent", path, ...absence(spec, machine))] };

  const findings = missingDeviceCapabilities(plan, {
    ...profile.capabilities,
    features: profile.features,
    limits: profile.limits,
  });
  const { alignment } = targetOf(profile);
  if (plan.compile.arena_alignment < alignment) {
    const message = `compile.arena_alignment is ${plan.compile.arena_alignment}, and the device needs at least ${alignment}`;
    findings.push(fault("limit_unmet", ["compile", "arena_alignment"], message));
  }
  return { profile, findings };
}
