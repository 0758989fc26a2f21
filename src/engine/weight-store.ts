import { interleave } from "../graph/codec.js";
import { isPacked, type Matrix, roundUp, sameFormat, storedArrays, storedBytes, storedRows } from "../graph/format.js";
import { type LazyParam, lazyArray, lazyTranspose, type ParamData } from "../graph/param.js";
import { quantize } from "../graph/quantize.js";
import { lazyTable } from "../graph/table.js";
import { invariant, PlanrunError } from "../host/errors.js";
import type { Host, TransferOptions } from "../host/host.js";
import { FLUSH_BYTES, rowsPerUpload } from "../planner/host-memory.js";
import type { Piece, Program, Region, Slot } from "../planner/program.js";
import type { BufferRange } from "./backends/backend.js";
import type { Device } from "./device.js";
import { RegionSet } from "./region-set.js";

export function isPersistent({ kind }: Region): boolean {
  return kind === "weight" || kind === "table" || kind === "state";
}

/** Reads and converts pieces through arrays that it reuses. */
class Uploader {
  readonly #arrays = { read: new Uint8Array(), quantized: new Uint8Array(), interleaved: new Uint8Array() };

  /** Yields each run of a piece's rows as it is to be written: where within the piece, and the bytes. */
  async *chunks(piece: Piece, source: LazyParam): AsyncGenerator<{ offset: number; bytes: Uint8Array }[]> {
    const { format, columns, leaf } = piece;
    const firstRow = "firstRow" in leaf ? (leaf.firstRow ?? 0) : 0;
    const destinations = storedArrays(piece);
    const step = rowsPerUpload(piece);
    for (let start = 0; start < piece.rows; start += step) {
      const rows = Math.min(step, piece.rows - start);
      const stored = { format: source.format, rows, columns };
      const bytes = this.#array("read", stored);
      await source.read(firstRow + start, rows, bytes);
      const ready = this.#convert(piece, stored, bytes);
      yield storedArrays({ format, rows, columns }).map(({ offset, rowBytes }, index) => ({
        offset: destinations[index].offset + start * rowBytes,
        bytes: ready.subarray(offset, offset + roundUp(storedRows(format, rows) * rowBytes, 4)),
      }));
    }
  }

  #array(use: "read" | "quantized" | "interleaved", matrix: Matrix): Uint8Array {
    if (this.#arrays[use].length < storedBytes(matrix)) this.#arrays[use] = new Uint8Array(storedBytes(matrix));
    return this.#arrays[use];
  }

  #convert({ format, leaf }: Piece, stored: Matrix, bytes: Uint8Array): Uint8Array {
    if (sameFormat(stored.format, format)) return bytes;
    invariant(isPacked(format), `${leaf.name} cannot be converted to ${format}`);
    const plain = { ...stored, format: { ...format, interleaved: undefined } };
    let packed = bytes;
    if (!sameFormat(stored.format, plain.format)) {
      invariant(!isPacked(stored.format), `${leaf.name} is already packed another way`);
      packed = this.#array("quantized", plain);
      if (!quantize(stored, bytes, plain.format, packed)) {
        throw new PlanrunError(
          "model_corrupt",
          `the tensor "${leaf.name}" cannot be quantized: it has a value that is NaN, infinite or beyond 65504`,
        );
      }
    }
    if (!format.interleaved) return packed;
    const result = this.#array("interleaved", { ...stored, format });
    interleave(plain, packed, result);
    return result;
  }
}

/** A device's one copy of a template's weights, tables and state. Every variant of the template binds these. */
export class WeightStore {
  readonly regions: RegionSet;
  readonly #host: Host;
  readonly #device: Device;
  readonly #slots: readonly Slot[];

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
    return new WeightStore(host, device, slots, await RegionSet.allocate(device, regions.filter(isPersistent)));
  }

  slot(index: number): BufferRange<unknown> {
    return this.regions.resolve(this.#slots[index]);
  }

  /** Computes the tables and streams in the params: all of them, or those named in `only`. */
  async load(
    params: ReadonlyMap<string, ParamData>,
    { signal, onProgress, only }: TransferOptions & { only?: ReadonlySet<string> } = {},
  ): Promise<void> {
    const work = this.#slots.flatMap((slot) =>
      slot.pieces
        .filter(({ leaf }) => leaf.kind !== "state" && (only?.has(leaf.name) ?? true))
        .map((piece) => ({ slot, piece })),
    );
    const total = work.reduce((sum, { piece }) => sum + storedBytes(piece), 0);
    const uploader = new Uploader();
    let [loaded, unflushed] = [0, 0];
    for (const { slot, piece } of work) {
      for await (const writes of uploader.chunks(piece, sourceOf(piece, params))) {
        signal?.throwIfAborted();
        for (const { offset, bytes } of writes) {
          this.regions.write({ ...slot, offset: slot.offset + piece.offset + offset }, bytes);
          unflushed += bytes.length;
        }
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

  dispose(): void {
    this.regions.dispose();
  }
}

function sourceOf({ leaf, format, rows, columns }: Piece, params: ReadonlyMap<string, ParamData>): LazyParam {
  if (leaf.kind === "table") return lazyTable(leaf.recipe, [rows, columns], (name) => params.get(name) as LazyParam);
  const data = params.get(leaf.name);
  if (!data) throw new PlanrunError("input_invalid", `the param "${leaf.name}" has not been set`);
  const transposed = leaf.kind === "param" && leaf.transposed;
  if (!("read" in data))
    return (transposed ? lazyTranspose : lazyArray)(data, [rows, columns], isPacked(format) ? "f32" : format);
  invariant(!transposed, `the lazy param ${leaf.name} cannot be transposed`);
  return data;
}
