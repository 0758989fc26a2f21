import type { Host } from "../host/host.js";
import type { DeviceProfile } from "../host/profile.js";
import type { Kernel } from "../kernels/kernel.js";
import type { Region } from "../planner/program.js";
import type { Backend, BufferRange, Read } from "./backends/backend.js";
import { openReference } from "./backends/reference.js";
import { openWebGpu } from "./backends/webgpu.js";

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
  readonly #kernels = new Map<string, Promise<unknown>>();

  private constructor(profile: DeviceProfile, backend: Backend) {
    this.profile = profile;
    this.#backend = backend;
  }

  static async open(host: Host, profile: DeviceProfile, features: readonly string[] = []): Promise<Device> {
    return new Device(
      profile,
      profile.backend === "webgpu" ? await openWebGpu(host, profile, features) : openReference(host),
    );
  }

  async allocate(region: Region): Promise<unknown> {
    const buffer = await this.#backend.createBuffer(region);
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

  compile(kernel: Kernel): Promise<unknown> {
    let compiled = this.#kernels.get(kernel.key);
    if (!compiled) {
      this.counters.compiles++;
      compiled = this.#backend.compile(kernel);
      this.#kernels.set(kernel.key, compiled);
    }
    return compiled;
  }

  bind(kernel: unknown, buffers: readonly BufferRange<unknown>[], dims: unknown): unknown {
    return this.#backend.bind(kernel, buffers, dims);
  }

  submit(steps: readonly unknown[], dims: Int32Array, reads: readonly Read<unknown>[]): Promise<void> {
    this.counters.submits++;
    this.counters.dispatches += steps.length;
    for (const { source } of reads) this.counters.bytesRead += source.bytes;
    return this.#backend.submit(steps, dims, reads);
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
