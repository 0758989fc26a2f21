import { type ErrorCode, PlanrunError } from "../host/errors.js";
import { type DeviceSpec, deviceName } from "../host/profile.js";

export interface Fallback extends DeviceSpec {
  /** Why this device was passed over, or left. */
  readonly reason: string;
  /** If it failed in mid-generation: how many new tokens it had made. */
  readonly position?: number;
}

/** Every device was tried, and none worked. */
export class DeviceFallbackError extends PlanrunError {
  override name = "DeviceFallbackError";
  readonly attempts: readonly Fallback[];

  constructor(attempts: readonly Fallback[], cause?: unknown) {
    super(
      "all_devices_failed",
      `no device worked:${attempts.map((attempt) => `\n  ${deviceName(attempt)}: ${attempt.reason}`).join("")}`,
      { cause },
    );
    this.attempts = attempts;
  }
}

const DEVICE_FAULTS: readonly ErrorCode[] = [
  "device_unavailable",
  "device_lost",
  "device_error",
  "does_not_fit",
  "out_of_memory",
  "compile_failed",
];

/** Whether a failure is one device's own, which the next device may not have. */
export function isDeviceFault(error: unknown): error is PlanrunError {
  return error instanceof PlanrunError && DEVICE_FAULTS.includes(error.code);
}
