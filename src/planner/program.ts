import type { DType, Matrix } from "../graph/format.js";
import type { Leaf } from "../graph/node.js";
import type { DeviceSpec, Phase } from "../host/profile.js";
import type { Kernel, Rows } from "../kernels/kernel.js";
import type { FusionReport } from "./fuse.js";

export const REGION_KINDS = ["weight", "table", "state", "arena", "scratch", "input", "uniform", "readback"] as const;
export type RegionKind = (typeof REGION_KINDS)[number];

/** One device buffer. The regions of a Program are all that it allocates. */
export interface Region {
  readonly id: string;
  readonly kind: RegionKind;
  readonly bytes: number;
  /** The region that this one should share a memory with, on a device that has several. */
  readonly beside?: string;
}

export interface Range {
  readonly region: string;
  readonly offset: number;
  readonly bytes: number;
}

/** A tensor, or a range of its rows, at an offset within a slot. */
export interface Piece extends Matrix {
  readonly leaf: Leaf;
  readonly offset: number;
}

/** Memory that outlives a run, bound as a whole. The params that only one kernel reads share a slot. */
export interface Slot extends Range {
  /** The block that first uses it. */
  readonly block?: string;
  readonly pieces: readonly Piece[];
}

export interface Step {
  readonly kernel: string;
  readonly block?: string;
  /** One per binding of the kernel. Weights and state go by slot, so that a step does not say where they live. */
  readonly buffers: readonly (Range | { readonly slot: number })[];
}

export type HostStep = { readonly kind: "write_inputs" } | { readonly kind: "read_outputs" };

/** Steps that run in one submission, with the host's work around them. */
export interface Segment {
  readonly before: readonly HostStep[];
  readonly steps: readonly Step[];
  readonly after: readonly HostStep[];
}

export interface ManifestEntry extends Range {
  readonly name: string;
  readonly dtype: DType;
  /** With run-time dims at their bounds. */
  readonly shape: readonly number[];
  /** The first axis, if its size is a run-time value. */
  readonly rows?: Rows;
}

export interface BindingManifest {
  readonly inputs: readonly ManifestEntry[];
  readonly params: readonly ManifestEntry[];
  readonly outputs: readonly (ManifestEntry & { readonly readback?: Range })[];
}

/** An arena buffer, live from step `first` to step `last` of its variant. */
export interface Lifetime extends Range {
  readonly name: string;
  readonly first: number;
  readonly last: number;
}

/** The template, specialized for one binding. */
export interface Variant {
  readonly phase: Phase;
  readonly dims: Readonly<Record<string, number>>;
  /** The dims whose value in `dims` is only a bound. Each run gives their values, in this order. */
  readonly runtimeDims: readonly string[];
  readonly segments: readonly Segment[];
  readonly manifest: BindingManifest;
  readonly lifetimes: readonly Lifetime[];
  /** If several runs may be in flight: for each, a readback buffer of its own for the chosen tokens. */
  readonly lanes?: readonly Range[];
}

/** LIR: everything that will run and every buffer that it needs, as plain JSON. */
export interface Program {
  readonly stage: "program";
  readonly device: DeviceSpec;
  readonly regions: readonly Region[];
  readonly slots: readonly Slot[];
  readonly kernels: readonly Kernel[];
  readonly variants: readonly Variant[];
  readonly rejectedFusions: FusionReport["rejected"];
}

/** Joins Programs of one template. They share slots, and since they never run at once, every other region too. */
export function linkPrograms(programs: readonly Program[]): Program {
  const regions = new Map<string, Region>();
  for (const region of programs.flatMap((program) => program.regions)) {
    if (region.bytes > (regions.get(region.id)?.bytes ?? -1)) regions.set(region.id, region);
  }
  const kernels = new Map(programs.flatMap((program) => program.kernels).map((kernel) => [kernel.key, kernel]));
  return {
    ...programs[0],
    regions: [...regions.values()],
    kernels: [...kernels.values()],
    variants: programs.flatMap((program) => program.variants),
  };
}

export function regionBytes(program: Program, kinds: readonly RegionKind[] = REGION_KINDS): number {
  return program.regions.reduce((sum, { kind, bytes }) => sum + (kinds.includes(kind) ? bytes : 0), 0);
}

export function stepsOf(variant: Variant): Step[] {
  return variant.segments.flatMap((segment) => segment.steps);
}

/** Cuts a variant's one segment before each step for which `starts` holds. */
export function cutSegments(variant: Variant, starts: (step: Step, previous: Step) => boolean): Variant {
  const [{ before, steps, after }] = variant.segments;
  const runs: Step[][] = [[]];
  for (const [index, step] of steps.entries()) {
    if (index > 0 && starts(step, steps[index - 1])) runs.push([]);
    runs[runs.length - 1].push(step);
  }
  const segments = runs.map((run, index) => ({
    before: index === 0 ? before : [],
    steps: run,
    after: index === runs.length - 1 ? after : [],
  }));
  return { ...variant, segments };
}
