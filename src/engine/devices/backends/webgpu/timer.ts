import { COPY_DST, COPY_SRC, MAP_READ, QUERY_RESOLVE } from "./usage.js";

/** Two for each step, within the 4,096 that a query set may have. */
export const MOST_TIMED_STEPS = 2048;

/** The timestamps of one submission, which has a pass for each step. Its few bytes are outside the Program's regions. */
export class StepTimer {
  readonly #querySet: GPUQuerySet;
  readonly #resolved: GPUBuffer;
  readonly #readable: GPUBuffer;

  constructor(device: GPUDevice, steps: number) {
    this.#querySet = device.createQuerySet({ type: "timestamp", count: 2 * steps });
    this.#resolved = device.createBuffer({ size: 16 * steps, usage: QUERY_RESOLVE | COPY_SRC });
    this.#readable = device.createBuffer({ size: 16 * steps, usage: COPY_DST | MAP_READ });
  }

  passOf(step: number): GPUComputePassDescriptor {
    const querySet = this.#querySet;
    return { timestampWrites: { querySet, beginningOfPassWriteIndex: 2 * step, endOfPassWriteIndex: 2 * step + 1 } };
  }

  resolve(encoder: GPUCommandEncoder): void {
    encoder.resolveQuerySet(this.#querySet, 0, this.#querySet.count, this.#resolved, 0);
    encoder.copyBufferToBuffer(this.#resolved, 0, this.#readable, 0, this.#resolved.size);
  }

  /** Fills in milliseconds, and frees what it holds. */
  async read(times: Float64Array): Promise<void> {
    try {
      await this.#readable.mapAsync(MAP_READ);
      const stamps = new BigInt64Array(this.#readable.getMappedRange());
      for (const step of times.keys()) times[step] = Math.max(0, Number(stamps[2 * step + 1] - stamps[2 * step]) / 1e6);
    } finally {
      for (const resource of [this.#querySet, this.#resolved, this.#readable]) resource.destroy();
    }
  }
}
