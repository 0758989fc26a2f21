import { invariant } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { type DeviceProfile, deviceName } from "../host/profile.js";
import type { Kernel } from "../kernels/kernel.js";
import type { Region } from "../planner/program.js";
import type { Backend, BufferRange, Read, SubmitOptions } from "./backends/backend.js";
import { openReference } from "./backends/reference.js";

/** Everything that was asked of a device, counted where it is asked. */
export interface DeviceCounters {
  liveBuffers: number;
  liveBytes: number;
  liveWeightBytes: number;
  peakBytes: number;
  peakWeightBytes: number;
  allocations: number;
  compiles: number;
  submits: number;
  dispatches: number;
  bytesWritten: number;
  bytesRead: number;
}

export interface DeviceOptions {
  /** WebGPU features to enable. */
  readonly features?: readonly string[];
  readonly onNotice?: (message: string) => void;
  /** For cpu devices that run at once in one process: the one that `leads` has the calling thread, and those `aside` have only workers. */
  readonly company?: "leads" | "aside";
}

/** A backend behind one allocator and one kernel cache. */
export class Device {
  readonly profile: DeviceProfile;
  readonly counters: DeviceCounters = {
    liveBuffers: 0,
    liveBytes: 0,
    liveWeightBytes: 0,
    peakBytes: 0,
    peakWeightBytes: 0,
    allocations: 0,
    compiles: 0,
    submits: 0,
    dispatches: 0,
    bytesWritten: 0,
    bytesRead: 0,
  };
  readonly #backend: Backend;
  readonly #buffers = new Map<unknown, Region>();
  readonly #kernels = new Map<string, { compiled: Promise<unknown>; users: number }>();

  private constructor(profile: DeviceProfile, backend: Backend) {
    this.profile = profile;
    this.#backend = backend;
  }

  static async open(
    host: Host,
    profile: DeviceProfile,
    { features = [], onNotice, company }: DeviceOptions = {},
  ): Promise<Device> {
    // Each backend brings its own code generator, so only the one in use is loaded.
    if (profile.backend === "webgpu") return Device.#openChecked(host, profile, { features, onNotice });
    if (profile.backend === "cpu")
      return new Device(
        profile,
        (await import("./backends/cpu/backend.js")).openCpu(host, profile, { onNotice, company }),
      );
    return new Device(profile, openReference(host));
  }

  /** A feature that fails its known-answer test is left out of the device's profile, and so of its kernels and its records. */
  static async #openChecked(host: Host, profile: DeviceProfile, options: DeviceOptions): Promise<Device> {
    const [{ openWebGpu }, { correctionFor }] = await Promise.all([
      import("./backends/webgpu/backend.js"),
      import("./checks/known-answers.js"),
    ]);
    const backend = await openWebGpu(host, profile, options.features ?? []);
    // The tests have counters of their own.
    const tested = new Device(profile, backend);
    const correction = await correctionFor(host, tested).catch(async (error: unknown) => {
      await tested.dispose();
      throw error;
    });
    if (!correction) return new Device(profile, backend);
    await tested.dispose();
    options.onNotice?.(`${deviceName(profile)} ${correction.notice}`);
    return Device.#openChecked(host, { ...profile, features: [...correction.features] }, options);
  }

  get isHostMemory(): boolean {
    return this.#backend.view !== undefined;
  }

  async allocate(region: Region, beside?: unknown): Promise<unknown> {
    const buffer = await this.#backend.createBuffer(region, beside);
    this.#buffers.set(buffer, region);
    this.counters.allocations++;
    this.#count(region, 1);
    return buffer;
  }

  release(buffer: unknown): void {
    const region = this.#buffers.get(buffer);
    if (!region) return;
    this.#buffers.delete(buffer);
    this.#backend.destroyBuffer(buffer);
    this.#count(region, -1);
  }

  write(buffer: unknown, offset: number, bytes: Uint8Array): void {
    this.counters.bytesWritten += bytes.length;
    this.#backend.write(buffer, offset, bytes);
  }

  /** The same, for a caller that fills the bytes in itself. */
  writable({ buffer, offset, bytes }: BufferRange<unknown>): Uint8Array {
    invariant(this.#backend.view, `the memory of ${this.profile.backend} cannot be written in place`);
    this.counters.bytesWritten += bytes;
    return this.#backend.view(buffer, offset, bytes);
  }

  /** A kernel stays compiled until each who asked for it has released it. */
  compile(kernel: Kernel): Promise<unknown> {
    const entry = this.#kernels.get(kernel.key) ?? { compiled: this.#backend.compile(kernel), users: 0 };
    if (entry.users++ === 0) this.counters.compiles++;
    this.#kernels.set(kernel.key, entry);
    return entry.compiled;
  }

  releaseKernel(kernel: Kernel): void {
    const entry = this.#kernels.get(kernel.key);
    if (!entry || --entry.users > 0) return;
    this.#kernels.delete(kernel.key);
    this.#backend.release?.(kernel);
  }

  bind(kernel: unknown, buffers: readonly BufferRange<unknown>[], dims: unknown): unknown {
    return this.#backend.bind(kernel, buffers, dims);
  }

  submit(
    steps: readonly unknown[],
    dims: Int32Array,
    reads: readonly Read<unknown>[],
    options: SubmitOptions<unknown> = {},
  ): Promise<void> {
    this.counters.submits++;
    this.counters.dispatches += steps.length;
    for (const { source } of reads) this.counters.bytesRead += source.bytes;
    return this.#backend.submit(steps, dims, reads, options);
  }

  /** Resolves once all writes so far have reached the device, and the driver has dropped its copies of them. */
  flush(): Promise<void> {
    return this.submit([], new Int32Array(), []);
  }

  async dispose(): Promise<void> {
    for (const buffer of [...this.#buffers.keys()]) this.release(buffer);
    await this.#backend.dispose();
  }

  #count({ kind, bytes }: Region, sign: 1 | -1): void {
    const { counters } = this;
    counters.liveBuffers += sign;
    counters.liveBytes += sign * bytes;
    if (kind === "weight") counters.liveWeightBytes += sign * bytes;
    counters.peakBytes = Math.max(counters.peakBytes, counters.liveBytes);
    counters.peakWeightBytes = Math.max(counters.peakWeightBytes, counters.liveWeightBytes);
  }
}
