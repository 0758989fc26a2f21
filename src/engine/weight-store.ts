import {
  dtypeOf,
  formatName,
  isPacked,
  type Matrix,
  type PackedFormat,
  roundUp,
  sameFormat,
  storedArrays,
  storedBytes,
  storedRows,
} from "../graph/format.js";
import { interleave } from "../graph/interleave.js";
import type { Leaf } from "../graph/node.js";
import {
  bytesOf,
  decodeValues,
  type LazyParam,
  lazyArray,
  lazyTranspose,
  type ParamData,
  readParam,
} from "../graph/param.js";
import { quantize } from "../graph/quantize.js";
import { lazyAngles } from "../graph/table.js";
import { invariant, PlanrunError } from "../host/errors.js";
import type { Host, TransferOptions } from "../host/host.js";
import { FLUSH_BYTES, rowsPerUpload } from "../planner/host-memory.js";
import type { Piece, Program, Slot } from "../planner/program.js";
import type { BufferRange } from "./backends/backend.js";
import type { Device } from "./device.js";
import { RegionSet } from "./region-set.js";

/** Some rows of a piece, in its format but for interleaving. */
interface Chunk extends Matrix {
  readonly start: number;
  readonly bytes: Uint8Array;
}

/** Reads and quantizes pieces through arrays that it reuses. */
class Uploader {
  readonly #arrays = { even: new Uint8Array(), odd: new Uint8Array(), quantized: new Uint8Array() };

  /** Each chunk is being read while the one before it is written. */
  async *chunks(piece: Piece, source: LazyParam): AsyncGenerator<Chunk> {
    const { columns, leaf } = piece;
    const firstRow = "firstRow" in leaf ? (leaf.firstRow ?? 0) : 0;
    const step = rowsPerUpload(piece);
    const read = async (start: number): Promise<Chunk | undefined> => {
      if (start >= piece.rows) return undefined;
      const stored = { format: source.format, rows: Math.min(step, piece.rows - start), columns };
      const bytes = this.#array((start / step) % 2 === 0 ? "even" : "odd", stored);
      await source.read(firstRow + start, stored.rows, bytes);
      return { ...stored, start, bytes };
    };
    for (let chunk = await read(0); chunk; ) {
      const next = read(chunk.start + step);
      // Its failure is met below, unless this chunk's comes first.
      next.catch(() => {});
      yield this.#converted(piece, chunk);
      chunk = await next;
    }
  }

  #array(use: "even" | "odd" | "quantized", matrix: Matrix): Uint8Array {
    if (this.#arrays[use].length < storedBytes(matrix)) this.#arrays[use] = new Uint8Array(storedBytes(matrix));
    return this.#arrays[use];
  }

  #converted({ format: wanted, leaf }: Piece, chunk: Chunk): Chunk {
    const format = isPacked(wanted) ? { ...wanted, interleaved: undefined } : wanted;
    if (sameFormat(chunk.format, format)) return chunk;
    if (format === "f32") return { ...chunk, format, bytes: bytesOf(decodeValues(chunk, chunk.bytes)) };
    invariant(isPacked(format) && !isPacked(chunk.format), `${leaf.name} cannot be converted to ${formatName(format)}`);
    const bytes = this.#array("quantized", { ...chunk, format });
    if (quantize(chunk, chunk.bytes, format, bytes)) return { ...chunk, format, bytes };
    throw new PlanrunError(
      "model_corrupt",
      `the tensor "${leaf.name}" cannot be quantized: it has a value that is NaN, infinite or beyond 65504`,
    );
  }
}

/** A device's one copy of a template's weights, tables and state. Every variant of the template binds these. */
export class WeightStore {
  readonly regions: RegionSet;
  readonly #host: Host;
  readonly #device: Device;
  readonly #slots: readonly Slot[];
  /** What `sync` took each param from. */
  #synced: Map<string, ParamData> | undefined;

  private constructor(host: Host, device: Device, slots: readonly Slot[], regions: RegionSet) {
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
        regions.filter(({ id }) => homes.has(id)),
      ),
    );
  }

  slot(index: number): BufferRange<unknown> {
    return this.regions.resolve(this.#slots[index]);
  }

  /** Computes the tables and streams in the params: all of them, or those for which `only` holds. */
  async load(
    params: ReadonlyMap<string, ParamData>,
    { signal, onProgress, only }: TransferOptions & { only?: (leaf: Leaf) => boolean } = {},
  ): Promise<void> {
    const work = this.#slots.flatMap((slot) =>
      slot.pieces
        .filter(({ leaf }) => leaf.kind !== "state" && (only?.(leaf) ?? true))
        .map((piece) => ({ slot, piece })),
    );
    const total = work.reduce((sum, { piece }) => sum + storedBytes(piece), 0);
    const uploader = new Uploader();
    let [loaded, unflushed] = [0, 0];
    for (const { slot, piece } of work) {
      for await (const chunk of uploader.chunks(piece, await sourceOf(piece, params))) {
        signal?.throwIfAborted();
        this.#write(slot, piece, chunk);
        unflushed += storedBytes(chunk);
        if (unflushed >= FLUSH_BYTES) {
          await this.#device.flush();
          await this.#host.yieldToEventLoop();
          unflushed = 0;
        }
      }
      loaded += storedBytes(piece);
      onProgress?.({ stage: "load", loaded, total });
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

  #write({ region, offset: home }: Slot, piece: Piece, chunk: Chunk): void {
    const ranges = storedArrays(piece).map(({ offset, rowBytes }) => ({
      region,
      offset: home + piece.offset + offset + chunk.start * rowBytes,
      bytes: roundUp(storedRows(piece.format, chunk.rows) * rowBytes, 4),
    }));
    if (isPacked(piece.format) && piece.format.interleaved) {
      const targets = ranges.map((range) => this.#device.writable(this.regions.resolve(range)));
      interleave({ ...chunk, format: chunk.format as PackedFormat }, chunk.bytes, targets);
    } else {
      for (const [index, { offset }] of storedArrays(chunk).entries())
        this.regions.write(ranges[index], chunk.bytes.subarray(offset, offset + ranges[index].bytes));
    }
  }
}

async function sourceOf(
  { leaf, format, rows, columns }: Piece,
  params: ReadonlyMap<string, ParamData>,
): Promise<LazyParam> {
  const [shape, dtype] = [[rows, columns], dtypeOf(format)];
  if (leaf.kind === "table") {
    const { recipe } = leaf;
    if (recipe.kind === "rope") return lazyAngles(recipe, shape, (name) => params.get(name) as LazyParam);
    return lazyArray(dtype === "f32" ? Float32Array.from(recipe.values) : Int32Array.from(recipe.values), shape, dtype);
  }
  const data = params.get(leaf.name);
  if (!data) throw new PlanrunError("input_invalid", `the param "${leaf.name}" has not been set`);
  if (leaf.kind === "param" && leaf.transposed) return lazyTranspose(await readParam(data), shape, dtype);
  return "read" in data ? data : lazyArray(data, shape, dtype);
}
