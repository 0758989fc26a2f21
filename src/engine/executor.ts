import { elementCount } from "../graph/dim.js";
import { bytesOf, type TensorArray, type TensorValue } from "../graph/param.js";
import { PlanrunError } from "../host/errors.js";
import { type Kernel, MAX_RUNTIME_DIMS, rowCount } from "../kernels/kernel.js";
import { type ManifestEntry, type Program, type Range, type Step, stepsOf, type Variant } from "../planner/program.js";
import { DIMS_REGION } from "../planner/specialize.js";
import type { BufferRange, Read, SubmitOptions } from "./backends/backend.js";
import type { Device } from "./device.js";
import { RegionSet } from "./region-set.js";
import type { WeightStore } from "./weight-store.js";

/** Is told how long each step took. */
export type KernelListener = (kernel: Kernel, milliseconds: number, rows: number) => void;

export interface RunRequest {
  readonly inputs: Readonly<Record<string, TensorArray>>;
  /** The values of the variant's run-time dims. */
  readonly dims?: Readonly<Record<string, number>>;
  /** The outputs to bring back. Default: all. */
  readonly outputs?: readonly string[];
  readonly onKernel?: KernelListener;
  /** Which of the variant's `lanes` takes the one output. Runs in different lanes may overlap. */
  readonly lane?: number;
  /** An input that is taken, on the device, from the start of an output of the run before. */
  readonly feed?: { readonly output: string; readonly input: string };
}

/** The bytes of each state region. */
export type StateSnapshot = ReadonlyMap<string, Uint8Array>;

interface BoundStep {
  readonly kernel: Kernel;
  readonly handle: unknown;
}

const DIMS_RANGE: Range = { region: DIMS_REGION.id, offset: 0, bytes: DIMS_REGION.bytes };

function shapeAt({ shape, rows }: ManifestEntry, dims: Int32Array): readonly number[] {
  return rows ? shape.with(0, rowCount(rows, dims)) : shape;
}

export interface ExecutorOptions {
  /** Regions that another owns, and that are large enough. Executors that never run at once can share them. */
  readonly workspace?: RegionSet;
  /** Compile a variant's kernels when it first runs. */
  readonly lazy?: boolean;
  /** The most variants that stay compiled. The oldest leaves first. Default: all. */
  readonly capacity?: number;
}

/** Obeys a Program. Its buffers are allocated when it is made, and unless it is told otherwise, its kernels compiled and bound. */
export class Executor {
  readonly program: Program;
  readonly #device: Device;
  readonly #store: WeightStore;
  readonly #regions: RegionSet;
  readonly #capacity: number;
  readonly #compiled = new Map<Variant, { readonly kernels: readonly Kernel[]; readonly ready: Promise<void> }>();
  readonly #bound = new Map<Step, BoundStep>();

  private constructor(device: Device, program: Program, store: WeightStore, regions: RegionSet, capacity: number) {
    this.#device = device;
    this.program = program;
    this.#store = store;
    this.#regions = regions;
    this.#capacity = capacity;
  }

  static async create(
    device: Device,
    program: Program,
    store: WeightStore,
    options: ExecutorOptions = {},
  ): Promise<Executor> {
    const { workspace = store.regions, lazy = false, capacity = program.variants.length } = options;
    const executor = new Executor(
      device,
      program,
      store,
      await RegionSet.allocate(device, program.regions, workspace),
      capacity,
    );
    try {
      await Promise.all(program.variants.slice(0, lazy ? 0 : capacity).map((variant) => executor.#prepare(variant)));
    } catch (error) {
      executor.dispose();
      throw error;
    }
    return executor;
  }

  /** One pass of a variant. Runs of one executor must not overlap, except in lanes. */
  async run(variant: Variant, request: RunRequest): Promise<Record<string, TensorValue>> {
    const dims = new Int32Array(MAX_RUNTIME_DIMS);
    for (const [index, name] of variant.runtimeDims.entries()) {
      const value = request.dims?.[name] as number;
      if (!(Number.isInteger(value) && value >= 0 && value <= variant.dims[name])) {
        throw new PlanrunError(
          "input_invalid",
          `the dim "${name}" must be from 0 to ${variant.dims[name]}, but is ${value}`,
        );
      }
      dims[index] = value;
    }
    await this.#prepare(variant);
    const results: [string, TensorValue][] = [];
    for (const { before, steps, after } of variant.segments) {
      if (before.some(({ kind }) => kind === "write_inputs")) this.#writeInputs(variant, request, dims);
      const reads = after.some(({ kind }) => kind === "read_outputs")
        ? this.#planReads(variant, request, dims, results)
        : [];
      const active = steps
        .map((step) => this.#bound.get(step) as BoundStep)
        .filter(({ kernel }) => rowCount(kernel.rows, dims) > 0);
      const times = request.onKernel && new Float64Array(active.length);
      await this.#device.submit(
        active.map(({ handle }) => handle),
        dims,
        reads,
        { times, copy: this.#planCopy(variant, request) },
      );
      times?.forEach(
        (time, step) => void request.onKernel?.(active[step].kernel, time, rowCount(active[step].kernel.rows, dims)),
      );
    }
    return Object.fromEntries(results);
  }

  /** Copies the state to the host, through the Program's own readback region. */
  async snapshotState(): Promise<StateSnapshot> {
    const readback = this.program.regions.find(({ kind }) => kind === "readback");
    const snapshot = new Map<string, Uint8Array>();
    for (const { id, bytes } of this.program.regions.filter(({ kind }) => kind === "state"))
      snapshot.set(id, await this.#regions.read({ region: id, offset: 0, bytes }, readback));
    return snapshot;
  }

  restoreState(snapshot: StateSnapshot): void {
    for (const [region, bytes] of snapshot)
      this.#store.regions.write({ region, offset: 0, bytes: bytes.length }, bytes);
  }

  dispose(): void {
    this.#regions.dispose();
    for (const variant of [...this.#compiled.keys()]) this.#release(variant);
  }

  #prepare(variant: Variant): Promise<void> {
    const known = this.#compiled.get(variant);
    if (known) return known.ready;
    const [oldest] = this.#compiled.keys();
    const keys = new Set(stepsOf(variant).map(({ kernel }) => kernel));
    const kernels = this.program.kernels.filter(({ key }) => keys.has(key));
    const ready = this.#bind(variant, kernels);
    if (this.#compiled.size === this.#capacity) this.#release(oldest);
    this.#compiled.set(variant, { kernels, ready });
    return ready;
  }

  async #bind(variant: Variant, kernels: readonly Kernel[]): Promise<void> {
    const codes = await Promise.all(kernels.map((kernel) => this.#device.compile(kernel)));
    const places = new Map(kernels.map(({ key }, index) => [key, index]));
    const dims = this.#regions.resolve(DIMS_RANGE).buffer;
    for (const step of stepsOf(variant)) {
      const index = places.get(step.kernel) as number;
      const buffers = step.buffers.map((buffer) =>
        "slot" in buffer ? this.#store.slot(buffer.slot) : this.#regions.resolve(buffer),
      );
      this.#bound.set(step, { kernel: kernels[index], handle: this.#device.bind(codes[index], buffers, dims) });
    }
  }

  #release(variant: Variant): void {
    for (const kernel of this.#compiled.get(variant)?.kernels ?? []) this.#device.releaseKernel(kernel);
    for (const step of stepsOf(variant)) this.#bound.delete(step);
    this.#compiled.delete(variant);
  }

  #writeInputs({ manifest }: Variant, { inputs }: RunRequest, dims: Int32Array): void {
    this.#regions.write(DIMS_RANGE, bytesOf(dims));
    for (const entry of manifest.inputs) {
      const data = inputs[entry.name];
      const count = elementCount(shapeAt(entry, dims));
      if (!(data instanceof (entry.dtype === "f32" ? Float32Array : Int32Array)) || data.length !== count) {
        throw new PlanrunError(
          "input_invalid",
          `the input "${entry.name}" must be ${entry.dtype === "f32" ? "a Float32Array" : "an Int32Array"} of ${count} values`,
        );
      }
      this.#regions.write(entry, bytesOf(data));
    }
  }

  #planCopy({ manifest }: Variant, { feed }: RunRequest): SubmitOptions<unknown>["copy"] {
    const named = (entries: readonly ManifestEntry[], name: string): BufferRange<unknown> =>
      this.#regions.resolve(entries.find((entry) => entry.name === name) as Range);
    return feed && { source: named(manifest.outputs, feed.output), target: named(manifest.inputs, feed.input) };
  }

  #planReads(
    { manifest, lanes }: Variant,
    { outputs, lane }: RunRequest,
    dims: Int32Array,
    results: [string, TensorValue][],
  ): Read<unknown>[] {
    return manifest.outputs.flatMap((entry) => {
      if (outputs && !outputs.includes(entry.name)) return [];
      const shape = shapeAt(entry, dims);
      const data = new (entry.dtype === "f32" ? Float32Array : Int32Array)(elementCount(shape));
      results.push([entry.name, { shape, data }]);
      if (data.length === 0) return [];
      const readback = lane === undefined ? entry.readback : lanes?.[lane];
      const staging = readback && this.#regions.resolve(readback);
      return [{ source: this.#regions.resolve({ ...entry, bytes: data.byteLength }), staging, target: bytesOf(data) }];
    });
  }
}
