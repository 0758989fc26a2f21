import { storedBytes } from "../../graph/format.js";
import type { Leaf } from "../../graph/node.js";
import type { ParamData } from "../../graph/param.js";
import type { Host, TransferOptions } from "../../host/host.js";
import { sum } from "../../host/numbers.js";
import { FLUSH_BYTES } from "../../planner/memory/host-memory.js";
import type { Program, WeightBinding } from "../../planner/program.js";
import type { BufferRange } from "../devices/backends/backend.js";
import type { Device } from "../devices/device.js";
import { RegionSet } from "../devices/region-set.js";
import { Converter, sourceOf } from "./convert.js";
import type { PreparedWeights } from "./prepared.js";

/** A device's one copy of a template's weights, tables and state. Every variant of the template binds these. */
export class WeightStore {
  readonly regions: RegionSet;
  readonly #host: Host;
  readonly #device: Device;
  readonly #slots: readonly WeightBinding[];
  /** What `sync` took each param from. */
  #synced: Map<string, ParamData> | undefined;

  private constructor(host: Host, device: Device, slots: readonly WeightBinding[], regions: RegionSet) {
    this.#host = host;
    this.#device = device;
    this.#slots = slots;
    this.regions = regions;
  }

  static async allocate(
    host: Host,
    device: Device,
    { regions, slots }: Pick<Program, "regions" | "slots">,
  ): Promise<WeightStore> {
    const homes = new Set(slots.map(({ region }) => region));
    return new WeightStore(
      host,
      device,
      slots,
      await RegionSet.allocate(
        device,
        regions.filter(({ id, kind }) => kind === "weight" || homes.has(id)),
      ),
    );
  }

  slot(index: number): BufferRange<unknown> {
    return this.regions.resolve(this.#slots[index]);
  }

  /** Computes the tables and streams in the params that stay on the device: all of them, or those for which `only` holds. */
  async load(
    params: ReadonlyMap<string, ParamData>,
    {
      signal,
      onProgress,
      only,
      prepared,
    }: TransferOptions & { only?: (leaf: Leaf) => boolean; prepared?: PreparedWeights } = {},
  ): Promise<void> {
    const work = this.#slots
      .filter(({ tier }) => !tier)
      .map((slot) => ({
        slot,
        pieces: slot.pieces.filter(({ leaf }) => leaf.kind !== "state" && (only?.(leaf) ?? true)),
      }))
      .filter(({ pieces }) => pieces.length > 0);
    const total = sum(work.flatMap(({ pieces }) => pieces.map(storedBytes)));
    const converter = new Converter();
    let [loaded, unflushed] = [0, 0];
    const onChunk = async (bytes: number): Promise<void> => {
      signal?.throwIfAborted();
      unflushed += bytes;
      if (unflushed < FLUSH_BYTES) return;
      await this.#device.flush();
      await this.#host.yieldToEventLoop();
      unflushed = 0;
    };
    for (const { slot, pieces } of work) {
      const sink = this.regions.sink(slot);
      const isFilled = await prepared?.fill(slot, 0, sink, onChunk);
      for (const piece of pieces) {
        if (!isFilled) await converter.write(piece, await sourceOf(piece, params), 0, sink, onChunk);
        loaded += storedBytes(piece);
        onProgress?.({ stage: "load", loaded, total });
      }
    }
    await this.#device.flush();
  }

  /** Uploads the params that differ from what it last did. They are compared by identity, so an array must not change. */
  async sync(params: ReadonlyMap<string, ParamData>, options: TransferOptions = {}): Promise<void> {
    const stale = [...params].filter(([name, data]) => this.#synced?.get(name) !== data);
    if (this.#synced && stale.length === 0) return;
    const names = new Set(stale.map(([name]) => name));
    await this.load(params, {
      ...options,
      only: ({ kind, name }) => (kind === "param" ? names.has(name) : !this.#synced),
    });
    this.#synced = new Map([...(this.#synced ?? []), ...stale]);
  }

  dispose(): void {
    this.regions.dispose();
  }
}
