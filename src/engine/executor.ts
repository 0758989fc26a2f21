import { elementCount } from "../graph/dim.js";
import { bytesOf, type TensorArray, type TensorValue } from "../graph/param.js";
import { invariant, PlanrunError } from "../host/errors.js";
import { type Kernel, MAX_RUNTIME_DIMS, rowCount } from "../kernels/kernel.js";
import type { ManifestEntry, Program, Range, Step, Variant } from "../planner/program.js";
import { DIMS_REGION } from "../planner/specialize.js";
import type { BufferRange, Read, SubmitOptions } from "./backends/backend.js";
import type { Device } from "./device.js";
import { RegionSet } from "./region-set.js";
import { isPersistent, type WeightStore } from "./weight-store.js";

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

/** Obeys a Program. All that it needs is allocated, compiled and bound when it is made, so a run does none of that. */
export class Executor {
  readonly program: Program;
  readonly #device: Device;
  readonly #store: WeightStore;
  readonly #regions: RegionSet;
  readonly #bound = new Map<Step, BoundStep>();

  private constructor(device: Device, program: Program, store: WeightStore, regions: RegionSet) {
    this.#device = device;
    this.program = program;
    this.#store = store;
    this.#regions = regions;
  }

  static async create(device: Device, program: Program, store: WeightStore): Promise<Executor> {
    const regions = await RegionSet.allocate(
      device,
      program.regions.filter((region) => !isPersistent(region)),
      store.regions,
    );
    const compiled = new Map(
      await Promise.all(
        program.kernels.map(async (kernel) => [kernel.key, { kernel, code: await device.compile(kernel) }] as const),
      ).catch((error: unknown) => {
        regions.dispose();
        throw error;
      }),
    );
    const executor = new Executor(device, program, store, regions);
    for (const step of program.variants.flatMap(({ segments }) => segments.flatMap(({ steps }) => steps))) {
      const entry = compiled.get(step.kernel);
      invariant(entry, `the Program lacks the kernel ${step.kernel}`);
      const buffers = step.buffers.map((buffer) =>
        "slot" in buffer ? store.slot(buffer.slot) : regions.resolve(buffer),
      );
      executor.#bound.set(step, {
        kernel: entry.kernel,
        handle: device.bind(entry.code, buffers, regions.resolve(DIMS_RANGE).buffer),
      });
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
    for (const { id, bytes: size } of this.program.regions.filter(({ kind }) => kind === "state")) {
      const copy = new Uint8Array(size);
      const step = readback?.bytes ?? size;
      for (let offset = 0; offset < size; offset += step) {
        const bytes = Math.min(step, size - offset);
        const source = this.#store.regions.resolve({ region: id, offset, bytes });
        const staging = readback && this.#regions.resolve({ region: readback.id, offset: 0, bytes });
        await this.#device.submit([], new Int32Array(), [
          { source, staging, target: copy.subarray(offset, offset + bytes) },
        ]);
      }
      snapshot.set(id, copy);
    }
    return snapshot;
  }

  restoreState(snapshot: StateSnapshot): void {
    for (const [region, bytes] of snapshot)
      this.#store.regions.write({ region, offset: 0, bytes: bytes.length }, bytes);
  }

  dispose(): void {
    this.#regions.dispose();
    for (const kernel of this.program.kernels) this.#device.releaseKernel(kernel);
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
