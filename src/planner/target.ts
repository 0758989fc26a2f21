import { PlanrunError } from "../host/errors.js";
import { demandAmong } from "../host/options.js";
import { type DeviceProfile, type DeviceSpec, deviceName, type Geometries, limitOf } from "../host/profile.js";
import { quote, suggest } from "../host/text.js";
import { exampleDevices, isPossibleDevice } from "../plan/device-names.js";

/** All that the compiler knows of a device. */
export interface Target extends DeviceSpec {
  /** The largest region, and so the largest tensor that one binding can hold. */
  readonly regionBytes: number;
  /** The finest alignment that the device allows a binding. */
  readonly alignment: number;
  readonly maxBindings: number;
  /** Whether results reach the host through a buffer of their own. */
  readonly needsReadback: boolean;
  /** Whether a linear kernel first copies its input to scratch space beside its weights, and wants packed ones interleaved. */
  readonly stagesInputs: boolean;
  readonly geometries: Geometries;
}

/**
 * A GPU wants neighbouring threads on neighbouring words, and many threads to a row. These follow what hand-written
 * WebGPU engines publish. They must never be tuned on a software adapter, which rewards the opposite.
 */
export const HARDWARE_GEOMETRIES: Geometries = {
  decode: {
    linear: { style: "direct", workgroup: 64, threads_per_row: 32, rows_per_thread: 4, columns: 1, subgroups: true },
    attention: { style: "tiled", threads_per_query: 64, shared_heads: 4, key_splits: 16 },
    reduce_threads: 256,
    sample_threads: 256,
  },
  prefill: {
    linear: { style: "tiled", threads_x: 16, threads_y: 16, packed_dots: true, half_tiles: true },
    attention: { style: "tiled", threads_per_query: 64, shared_heads: 4 },
    reduce_threads: 64,
    sample_threads: 256,
  },
  steps_in_flight: 2,
};

/** On a software adapter a thread is a SIMD lane and a barrier is a context switch, so each thread works alone. */
export const SOFTWARE_GEOMETRIES: Geometries = {
  decode: {
    linear: { style: "direct", workgroup: 8, threads_per_row: 1, rows_per_thread: 4, columns: 1 },
    attention: { style: "registers", threads_per_query: 8, shared_heads: 4 },
    reduce_threads: 8,
    sample_threads: 8,
  },
  prefill: {
    linear: { style: "direct", workgroup: 8, threads_per_row: 1, rows_per_thread: 8, columns: 8 },
    attention: { style: "registers", threads_per_query: 1, shared_heads: 4 },
    reduce_threads: 1,
    sample_threads: 8,
  },
};

/** The cpu backend reads three numbers of these: the activation rows of a tile, the heads that share a key, and the splits. */
export const CPU_GEOMETRIES: Geometries = {
  decode: {
    linear: { style: "direct", workgroup: 1, threads_per_row: 1, rows_per_thread: 4, columns: 1 },
    attention: { style: "registers", threads_per_query: 1, shared_heads: 4, key_splits: 8 },
    reduce_threads: 1,
    sample_threads: 1,
  },
  prefill: {
    linear: { style: "direct", workgroup: 1, threads_per_row: 1, rows_per_thread: 4, columns: 8 },
    attention: { style: "registers", threads_per_query: 1, shared_heads: 4 },
    reduce_threads: 1,
    sample_threads: 1,
  },
};

function defaultGeometries({ backend, device, description = "" }: DeviceProfile): Geometries {
  if (backend !== "webgpu") return CPU_GEOMETRIES;
  if (!device.startsWith("gpu:")) return SOFTWARE_GEOMETRIES;
  // Apple's GPUs have no instruction for packed dots, and emulate them.
  const { prefill } = HARDWARE_GEOMETRIES;
  const linear = { ...prefill.linear, packed_dots: !/apple/i.test(description) };
  return { ...HARDWARE_GEOMETRIES, prefill: { ...prefill, linear } };
}

/** Kernels index with i32, and a region of this size holds 2^31 four-bit weights. */
const MAX_REGION_BYTES = 2 ** 30;

/** Slots, inputs and outputs start on a multiple of this, which suits every WebGPU device. */
export const BINDING_ALIGNMENT = 256;

/** A device of a profile; or `{ backend, device }`, `"backend/device"` or `"backend"`, at the limits that WebGPU guarantees. */
export type TargetDevice = DeviceProfile | DeviceSpec | string;

export function profileOf(given: TargetDevice): DeviceProfile {
  const [name, own] = typeof given === "string" ? given.split("/") : [given?.backend, given?.device];
  demandAmong("backend", name, ["webgpu", "cpu", "reference"]);
  const spec = { backend: name, device: own ?? exampleDevices(name)[0] };
  if (!isPossibleDevice(spec))
    throw new PlanrunError("input_invalid", `there is no device ${quote(deviceName(spec))}`, {
      hint: suggest(own, exampleDevices(name)),
    });
  return { capabilities: {}, features: [], limits: {}, ...(typeof given === "string" ? {} : given), ...spec };
}

export function targetOf(profile: DeviceProfile): Target {
  const { backend, device } = profile;
  const largest = Math.min(
    limitOf(profile, "maxStorageBufferBindingSize"),
    limitOf(profile, "maxBufferSize"),
    MAX_REGION_BYTES,
  );
  return {
    backend,
    device,
    regionBytes: largest - (largest % BINDING_ALIGNMENT),
    alignment: limitOf(profile, "minStorageBufferOffsetAlignment"),
    maxBindings: limitOf(profile, "maxStorageBuffersPerShaderStage"),
    needsReadback: backend === "webgpu",
    stagesInputs: backend === "cpu",
    geometries: profile.geometries ?? defaultGeometries(profile),
  };
}
