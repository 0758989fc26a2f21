import { invariant } from "../host/errors.js";
import { BLOCK_CODES, isPacked, type Matrix, type PackedFormat, packedLayout } from "./format.js";
import { bfloatToFloat, floatToHalf, halfToFloat } from "./half.js";

/** Reads the element at a flat index. */
export type ElementReader = (index: number) => number;

export function view<T>(
  type: { new (buffer: ArrayBufferLike, offset: number, length: number): T; BYTES_PER_ELEMENT: number },
  bytes: Uint8Array,
): T {
  return new type(bytes.buffer, bytes.byteOffset, Math.floor(bytes.length / type.BYTES_PER_ELEMENT));
}

export function powerScale(byte: number): number {
  return byte < 2 ? 0 : 2 ** (byte - 128);
}

function packedReader(format: PackedFormat, { rows, columns }: Matrix, bytes: Uint8Array): ElementReader {
  invariant(!format.interleaved, "only the cpu backend reads interleaved weights");
  const { planes, scales, subScales } = packedLayout(format, rows, columns);
  const halves = view(Uint16Array, bytes);
  const signed = view(Int8Array, bytes);
  const perGroup = format.bias ? 2 : 1;
  return (index) => {
    const row = Math.floor(index / columns);
    const column = index - row * columns;
    const inBlock = column % BLOCK_CODES;
    let code = 0;
    for (const { offset, rowBytes, width, shift } of planes) {
      const byte = bytes[offset + row * rowBytes + ((column - inBlock) * width) / 8 + (inBlock % (4 * width))];
      code |= ((byte >> (width * Math.floor(inBlock / (4 * width)))) & ((1 << width) - 1)) << shift;
    }
    const at = scales.offset + Math.floor(index / format.groupSize) * scales.unitBytes;
    let scale = format.powerScales ? powerScale(bytes[at]) : halfToFloat(halves[at / 2]);
    let bias = format.bias ? halfToFloat(halves[at / 2 + 1]) : 0;
    if (subScales && format.subGroupSize) {
      const subGroup = subScales.offset + Math.floor(index / format.subGroupSize) * perGroup;
      scale *= signed[subGroup];
      if (format.bias) bias *= signed[subGroup + 1];
    }
    return scale * (format.codeTable ? format.codeTable[code] : code - (format.zeroPoint ?? 0)) + bias;
  };
}

export function elementReader(matrix: Matrix, bytes: Uint8Array): ElementReader {
  const { format } = matrix;
  if (isPacked(format)) return packedReader(format, matrix, bytes);
  if (format === "f16" || format === "bf16") {
    const halves = view(Uint16Array, bytes);
    return format === "f16" ? (index) => halfToFloat(halves[index]) : (index) => bfloatToFloat(halves[index]);
  }
  const values = format === "f32" ? view(Float32Array, bytes) : view(Int32Array, bytes);
  return (index) => values[index];
}

/** Writes the element at a flat index. Kernels store f32, f16, i32 and bool. */
export function elementWriter({ format }: Matrix, bytes: Uint8Array): (index: number, value: number) => void {
  const values =
    format === "f16"
      ? view(Uint16Array, bytes)
      : format === "f32"
        ? view(Float32Array, bytes)
        : view(Int32Array, bytes);
  return (index, value) => {
    values[index] = format === "f16" ? floatToHalf(value) : value;
  };
}

/** Writes one row's codes into the bit planes of `target`. `codes` is padded with zeros to whole blocks. */
export function packCodes(
  layout: ReturnType<typeof packedLayout>,
  row: number,
  codes: Uint8Array,
  target: Uint8Array,
): void {
  const quads = view(Uint32Array, codes);
  const words = view(Uint32Array, target);
  for (const { offset, rowBytes, width, shift } of layout.planes) {
    const mask = ((1 << width) - 1) * 0x01010101;
    let at = (offset + row * rowBytes) / 4;
    for (let block = 0; block < quads.length; block += 8) {
      for (let word = 0; word < width; word++) {
        let bits = 0;
        for (let quad = word; quad < 8; quad += width)
          bits |= ((quads[block + quad] >>> shift) & mask) << (quad - word);
        words[at++] = bits;
      }
    }
  }
}
