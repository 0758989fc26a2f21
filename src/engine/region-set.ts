import { invariant } from "../host/errors.js";
import type { Range, Region } from "../planner/program.js";
import type { BufferRange } from "./backends/backend.js";
import type { Device } from "./device.js";

/** The device buffers of some regions, with one owner. */
export class RegionSet {
  readonly #device: Device;
  readonly #buffers = new Map<string, unknown>();

  private constructor(device: Device) {
    this.#device = device;
  }

  /** A region may ask to lie beside an earlier one, or beside one of `others`. */
  static async allocate(device: Device, regions: readonly Region[], others?: RegionSet): Promise<RegionSet> {
    const set = new RegionSet(device);
    try {
      for (const region of regions) {
        const beside =
          region.beside &&
          (others ? [set, others] : [set]).map((owner) => owner.#buffers.get(region.beside as string)).find(Boolean);
        set.#buffers.set(region.id, await device.allocate(region, beside));
      }
    } catch (error) {
      set.dispose();
      throw error;
    }
    return set;
  }

  resolve({ region, offset, bytes }: Range): BufferRange<unknown> {
    const buffer = this.#buffers.get(region);
    invariant(buffer !== undefined, `the region ${region} is not allocated`);
    return { buffer, offset, bytes };
  }

  write(range: Range, bytes: Uint8Array): void {
    this.#device.write(this.resolve(range).buffer, range.offset, bytes);
  }

  dispose(): void {
    for (const buffer of this.#buffers.values()) this.#device.release(buffer);
    this.#buffers.clear();
  }
}
