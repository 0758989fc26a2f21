import type { LazyParam } from "../graph/param.js";
import type { Encoding, StoredTensor } from "./stored.js";

/** Where a weight's row is stored, and how many of its rows lie together from there. */
export type RowMap = (row: number) => readonly [tensor: StoredTensor, storedRow: number, count: number];

const TRANSPOSE_BLOCK_BYTES = 2 ** 20;

/** The array that the last repacking read into. A read takes it while it waits, so two at once never share it. */
let spare: WeakRef<Uint8Array> | undefined;

async function gather(
  locate: RowMap,
  rowBytes: number,
  firstRow: number,
  rows: number,
  target: Uint8Array,
): Promise<void> {
  for (let done = 0; done < rows; ) {
    const [{ source, offset }, storedRow, together] = locate(firstRow + done);
    const count = Math.min(together, rows - done);
    await source.read(offset + storedRow * rowBytes, target.subarray(done * rowBytes, (done + count) * rowBytes));
    done += count;
  }
}

/** Reads a weight of this shape from stored rows. The rows that `locate` finds for a vector are its single values. */
export function rowReader(encoding: Encoding, shape: readonly number[], locate: RowMap): LazyParam["read"] {
  const columns = shape[shape.length - 1];
  const { blockBytes, blockValues, repack } = encoding;
  const rowBytes = (columns / blockValues) * blockBytes;
  if (shape.length === 1) return (_, __, target) => gather(locate, blockBytes, 0, columns, target);
  if (!repack) return (firstRow, rows, target) => gather(locate, rowBytes, firstRow, rows, target);
  return async (firstRow, rows, target) => {
    const kept = spare?.deref();
    spare = undefined;
    const stored = kept && kept.length >= rows * rowBytes ? kept : new Uint8Array(rows * rowBytes);
    await gather(locate, rowBytes, firstRow, rows, stored);
    repack(stored, rows, columns, target);
    spare = new WeakRef(stored);
  };
}

/** Reads the columns of a stored [depth, width] matrix as rows, from column `start`, a block of stored rows at a time. */
export function columnReader(
  { shape: [depth, width], source, offset }: StoredTensor,
  size: number,
  start: number,
): LazyParam["read"] {
  const Units = size === 2 ? Uint16Array : Uint32Array;
  const blockRows = Math.min(depth, Math.ceil(TRANSPOSE_BLOCK_BYTES / (width * size)));
  return async (firstColumn, count, target) => {
    const block = new Units(blockRows * width);
    const result = new Units(target.buffer as ArrayBuffer, target.byteOffset, count * depth);
    for (let first = 0; first < depth; first += blockRows) {
      const rows = Math.min(blockRows, depth - first);
      await source.read(offset + first * width * size, new Uint8Array(block.buffer, 0, rows * width * size));
      for (let column = 0; column < count; column++) {
        for (let row = 0; row < rows; row++)
          result[column * depth + first + row] = block[row * width + start + firstColumn + column];
      }
    }
  };
}
