import { type DeviceSpec, deviceName } from "../host/profile.js";

/** Each backend, with the names that its devices can have and an example of each kind. */
const NAMES = new Map([
  ["webgpu", { pattern: /^(gpu|software):(0|[1-9]\d*)$/, examples: ["gpu:0", "software:0"] }],
  ["cpu", { pattern: /^cpu:0$/, examples: ["cpu:0"] }],
  ["reference", { pattern: /^cpu:0$/, examples: ["cpu:0"] }],
  ["auto", { pattern: /^fastest$/, examples: ["fastest"] }],
]);

export const BACKENDS = [...NAMES.keys()];

export function exampleDevices(backend: string): string[] {
  return NAMES.get(backend)?.examples ?? [];
}

/** Whether some machine could have this device. */
export function isPossibleDevice({ backend, device }: DeviceSpec): boolean {
  return NAMES.get(backend)?.pattern.test(device) ?? false;
}

/** A selector is `backend` or `backend/device`, and picks devices for a policy. */
export const EXAMPLE_SELECTORS = BACKENDS.filter((backend) => backend !== "auto").flatMap((backend) => [
  backend,
  ...exampleDevices(backend).map((device) => `${backend}/${device}`),
]);

export function isSelector(text: string): boolean {
  const [backend, ...device] = text.split("/");
  return (
    backend !== "auto" &&
    (device.length === 0 ? NAMES.has(backend) : isPossibleDevice({ backend, device: device.join("/") }))
  );
}

export function selects(selector: string, spec: DeviceSpec): boolean {
  return selector === spec.backend || selector === deviceName(spec);
}
