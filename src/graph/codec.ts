import { BLOCK_CODES, isPacked, type Matrix, type PackedFormat, packedLayout } from "./format.js";
import { bfloatToFloat, floatToHalf, halfToFloat } from "./half.js";

/** Reads the element at a flat index. */
export type ElementReader = (index: number) => number;

function view<T>(
  type: { new (buffer: ArrayBufferLike, offset: number, length: number): T; BYTES_PER_ELEMENT: number },
  bytes: Uint8Array,
): T {
  return new type(bytes.buffer, bytes.byteOffset, Math.floor(bytes.length / type.BYTES_PER_ELEMENT));
}

function packedReader(format: PackedFormat, { rows, columns }: Matrix, bytes: Uint8Array): ElementReader {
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
    const group = scales.offset / 2 + Math.floor(index / format.groupSize) * perGroup;
    let scale = halfToFloat(halves[group]);
    let bias = format.bias ? halfToFloat(halves[group + 1]) : 0;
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

/** The format that `quantizeAffine` writes. */
export function affineFormat(bits: number, groupSize: number): PackedFormat {
  return { bits, groupSize, bias: true };
}

/**
 * Quantizes a float matrix so that each group's least and greatest weight fall on the first and last code. Codes are
 * chosen against the scale and bias as f16 stores them. Returns false if a weight is not finite or is beyond f16.
 */
export function quantizeAffine(source: Matrix, bytes: Uint8Array, format: PackedFormat, target: Uint8Array): boolean {
  const { rows, columns } = source;
  const { groupSize } = format;
  const layout = packedLayout(format, rows, columns);
  const read = elementReader(source, bytes);
  const halves = view(Uint16Array, target);
  const group = new Float32Array(groupSize);
  const codes = new Uint8Array(Math.ceil(columns / BLOCK_CODES) * BLOCK_CODES);
  const lastCode = 2 ** format.bits - 1;
  let at = layout.scales.offset / 2;
  for (let row = 0; row < rows; row++) {
    for (let start = 0; start < columns; start += groupSize) {
      let low = Number.POSITIVE_INFINITY;
      let high = Number.NEGATIVE_INFINITY;
      for (let i = 0; i < groupSize; i++) {
        const value = read(row * columns + start + i);
        if (!(Math.abs(value) <= 65504)) return false;
        group[i] = value;
        if (value < low) low = value;
        if (value > high) high = value;
      }
      halves[at] = floatToHalf((high - low) / lastCode);
      halves[at + 1] = floatToHalf(low);
      const scale = halfToFloat(halves[at++]);
      const bias = halfToFloat(halves[at++]);
      const inverse = scale === 0 ? 0 : 1 / scale;
      for (let i = 0; i < groupSize; i++) {
        const code = ((group[i] - bias) * inverse + 0.5) | 0;
        codes[start + i] = Math.max(0, Math.min(code, lastCode));
      }
    }
    packCodes(layout, row, codes, target);
  }
  return true;
}
