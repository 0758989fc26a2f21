import { z } from "zod/v3";
import { byteSize } from "./byte-size.js";

const count = z.number().int().min(1).max(1024);
const powerOfTwo = count.refine((value) => (value & (value - 1)) === 0, "must be a power of two");

const flag = z.boolean().optional();

const linearGeometry = z.discriminatedUnion("style", [
  z
    .object({
      style: z.literal("direct").describe("Threads read weights straight into registers."),
      workgroup: powerOfTwo,
      threads_per_row: powerOfTwo.describe("Threads that share the dot product of one weight row."),
      rows_per_thread: count.max(16).describe("Weight rows that one thread accumulates."),
      columns: count.max(16).describe("Activation rows that one pass over the weights serves."),
      subgroups: flag.describe("Threads add up their sums by subgroup shuffles, if the device has them."),
    })
    .strict(),
  z
    .object({
      style: z.literal("tiled").describe("Weights and activations are unpacked into workgroup memory, once a tile."),
      threads_x: count.max(32),
      threads_y: count.max(32),
      packed_dots: flag.describe(
        "Packed weights multiply activations that are rounded to 8 bits, if the device has such dots.",
      ),
      half_tiles: flag.describe("Packed and f16 weights are staged as f16, if the device has shader-f16."),
    })
    .strict(),
]);

const attentionGeometry = z
  .object({
    style: z
      .enum(["registers", "tiled"])
      .describe("registers: each thread keeps its own softmax. tiled: a workgroup scores a tile of keys together."),
    threads_per_query: powerOfTwo,
    shared_heads: count.max(8).describe("The most query heads that share one read of a key and value."),
    key_splits: count
      .max(32)
      .optional()
      .describe("In a long context, the parts that a query's keys are shared out in."),
  })
  .strict();

const phaseGeometry = z
  .object({
    linear: linearGeometry,
    attention: attentionGeometry,
    reduce_threads: powerOfTwo.describe("Threads that share one row of a reduction."),
    sample_threads: powerOfTwo.describe("Threads that share the choice of one token."),
  })
  .strict();

const geometries = z
  .object({
    decode: phaseGeometry,
    prefill: phaseGeometry,
    steps_in_flight: count
      .max(4)
      .optional()
      .describe("On webgpu: the decode steps that are submitted before the first is waited for."),
  })
  .strict();

/** A feature of the WGSL language. A profile lists it among those of the device. */
export const PACKED_DOTS = "packed_4x8_integer_dot_product";

export const MAX_THREADS = 256;

export const deviceProfileSchema = z
  .object({
    backend: z.string().min(1),
    device: z.string().min(1),
    description: z.string().optional().describe("The adapter and its driver."),
    capabilities: z
      .object({ exact_completion: flag, transfers: flag, collectives: flag })
      .strict()
      .describe("A capability that is not listed counts as missing."),
    features: z.array(z.string()).describe("WebGPU feature names; for the cpu backend, simd and relaxed-simd."),
    limits: z
      .record(z.number().int().min(0))
      .describe("WebGPU limits. For one that is not listed, the planner assumes the default."),
    threads: z.number().int().min(1).max(MAX_THREADS).optional().describe("For the cpu backend: the usable cores."),
    geometries: geometries.optional().describe("Kernel geometries. Absent: the defaults for this kind of device."),
    memory_bytes: byteSize.optional().describe("The device's memory, which WebGPU does not report."),
    shared_memory: flag.describe(
      "Its memory is the host's, as on Apple silicon and integrated GPUs. Default: as its description suggests.",
    ),
    reserved_bytes: byteSize.optional().describe("The part of memory_bytes that a plan may not use."),
  })
  .strict();

export const PROFILE_VERSION = 1;

export const profileSchema = z
  .object({
    $schema: z.string().optional(),
    description: z.string().optional().describe("What the machine is."),
    profile_version: z.literal(PROFILE_VERSION).describe("The version of this format."),
    runtime: z.enum(["node", "browser"]).optional().describe("Where plans will run. Default: node."),
    host_memory_bytes: byteSize.describe(
      "The memory of the machine, which the cpu backend and software adapters also use.",
    ),
    devices: z.array(deviceProfileSchema).describe("Its devices."),
  })
  .strict()
  .describe("A machine that plans are validated against.");

export type Profile = z.output<typeof profileSchema>;
export type DeviceProfile = z.output<typeof deviceProfileSchema>;
export type Geometries = z.output<typeof geometries>;
export type PhaseGeometry = z.output<typeof phaseGeometry>;
export type LinearGeometry = z.output<typeof linearGeometry>;
export type AttentionGeometry = z.output<typeof attentionGeometry>;

export const PHASES = ["prefill", "decode"] as const;
export type Phase = (typeof PHASES)[number];

/** The feature that each optional path of a linear kernel needs. */
export const PATH_FEATURES = { subgroups: "subgroups", packed_dots: PACKED_DOTS, half_tiles: "shader-f16" } as const;
export type LinearPath = keyof typeof PATH_FEATURES;

/** The most workgroup memory of a tiled geometry: for each thread along a side, four rows of 32 floats. */
export function tileBytes({ threads_x, threads_y }: Extract<LinearGeometry, { style: "tiled" }>): number {
  return (threads_x + threads_y) * 4 * 32 * 4;
}

export function pathsOf(geometry: LinearGeometry): LinearPath[] {
  return Object.entries(geometry).flatMap(([key, value]) => (value === true ? (key as LinearPath) : []));
}

/** The geometry with only those of its paths that `keeps` accepts. */
export function withPaths(geometry: LinearGeometry, keeps: (path: LinearPath) => boolean): LinearGeometry {
  return { ...geometry, ...Object.fromEntries(pathsOf(geometry).map((path) => [path, keeps(path)])) };
}

/** Where something runs. */
export interface DeviceSpec {
  readonly backend: string;
  readonly device: string;
}

export function deviceName({ backend, device }: DeviceSpec): string {
  return `${backend}/${device}`;
}

export function findDevice(profile: Profile, spec: DeviceSpec): DeviceProfile | undefined {
  return profile.devices.find((entry) => deviceName(entry) === deviceName(spec));
}

/** The limits that every WebGPU device guarantees, of those that planrun's kernels depend on. */
export const DEFAULT_LIMITS = {
  maxBufferSize: 256 * 2 ** 20,
  maxStorageBufferBindingSize: 128 * 2 ** 20,
  maxStorageBuffersPerShaderStage: 8,
  minStorageBufferOffsetAlignment: 256,
  maxComputeWorkgroupStorageSize: 16384,
  maxComputeInvocationsPerWorkgroup: 256,
  maxComputeWorkgroupSizeX: 256,
  maxComputeWorkgroupsPerDimension: 65535,
} as const;

export function limitOf(device: DeviceProfile, name: keyof typeof DEFAULT_LIMITS): number {
  return device.limits[name] ?? DEFAULT_LIMITS[name];
}

/** What a plan may use of a device's memory, if the profile says how much it has. */
export function usableBytes({ memory_bytes, reserved_bytes = 0 }: DeviceProfile): number | undefined {
  return memory_bytes === undefined ? undefined : Math.max(0, memory_bytes - reserved_bytes);
}

/** WebGPU does not say whether a GPU is integrated, but its name mostly does. */
const INTEGRATED = [
  /\b(apple|arm|mali|qualcomm|adreno|img-tec|powervr|broadcom|v3d|xclipse|tegra|orin|gb10)\b/i,
  // Intel's cards are Arc A and B with a number, and the architectures that end in hp or hpg.
  /\bintel\b(?!.*(\b[ab]\d{2,3}m?\b|hpg?\b|\bdg\d|\bbmg\b|xe.max))/i,
  // AMD's cards are RX, Pro or Instinct.
  /\bradeon[ -]?(\(?tm\)?)?[ -](graphics|\d{3}m|80\d0s|vega[ -]\d{1,2}[ -]graphics)\b/i,
  /\b(raven|picasso|renoir|vangogh|rembrandt|raphael|phoenix|gfx115\d)/i,
];

export function looksIntegrated(description: string): boolean {
  return INTEGRATED.some((pattern) => pattern.test(description));
}

/** Only a hardware GPU may have memory of its own. */
export function hasOwnMemory({ device, description = "", shared_memory }: DeviceProfile): boolean {
  return device.startsWith("gpu:") && !(shared_memory ?? looksIntegrated(description));
}
