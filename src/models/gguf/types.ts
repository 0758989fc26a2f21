import { view } from "../../graph/codec.js";
import { MX_FP4, type PackedFormat, packedLayout } from "../../graph/format.js";
import { type Encoding, FLOAT_ENCODINGS } from "../stored.js";

/** The arrays of a packed matrix, each as wide as its unit. */
interface Arrays {
  readonly low: Int32Array;
  /** The second bit plane, if there is one. */
  readonly high: Int32Array;
  readonly scales: Uint16Array;
  readonly powers: Uint8Array;
  readonly subScales: Int8Array;
}

/** Moves block number `block`, which is at byte `at` of `from`. */
type BlockMover = (from: DataView, at: number, to: Arrays, block: number) => void;

function packed(format: PackedFormat, blockBytes: number, move: BlockMover): Encoding {
  return {
    format,
    blockValues: format.groupSize,
    blockBytes,
    repack(stored, rows, columns, target) {
      const { planes, scales, subScales } = packedLayout(format, rows, columns);
      const to = {
        low: view(Int32Array, target),
        high: view(Int32Array, target.subarray(planes[1]?.offset)),
        scales: view(Uint16Array, target.subarray(scales.offset)),
        powers: target.subarray(scales.offset),
        subScales: view(Int8Array, target.subarray(subScales?.offset)),
      };
      const from = new DataView(stored.buffer, stored.byteOffset);
      for (let block = 0, count = (rows * columns) / format.groupSize; block < count; block++)
        move(from, block * blockBytes, to, block);
    },
  };
}

/** GGUF's 16 bytes for 32 four-bit codes are a plane's already. */
function moveNibbles(from: DataView, at: number, { low }: Arrays, block: number): void {
  for (let word = 0; word < 4; word++) low[4 * block + word] = from.getInt32(at + 4 * word, true);
}

/** By a byte that has a bit for each of eight codes: those bits where a plane of width 1 has the first eight. */
const SPREAD = Int32Array.from({ length: 256 }, (_, byte) => {
  let word = 0;
  for (let code = 0; code < 8; code++) word |= ((byte >> code) & 1) << (8 * (code % 4) + (code >> 2));
  return word;
});

function moveFifthBits(from: DataView, at: number, { high }: Arrays, block: number): void {
  let word = 0;
  for (let byte = 0; byte < 4; byte++) word |= SPREAD[from.getUint8(at + byte)] << (2 * byte);
  high[block] = word;
}

/** Moves 32 codes, each `width` bits from `shift` of a byte of its own, to be the run of number `run` in a plane. */
function moveField(from: DataView, at: number, shift: number, width: number, plane: Int32Array, run: number): void {
  const mask = ((1 << width) - 1) * 0x01010101;
  for (let word = 0; word < width; word++) {
    let bits = 0;
    for (let quad = word; quad < 8; quad += width)
      bits |= ((from.getInt32(at + 4 * quad, true) >>> shift) & mask) << (quad - word);
    plane[width * run + word] = bits;
  }
}

function moveScale(from: DataView, at: number, { scales }: Arrays, block: number): void {
  scales[block] = from.getUint16(at, true);
}

function moveScaleAndBias(from: DataView, at: number, { scales }: Arrays, block: number): void {
  scales[2 * block] = from.getUint16(at, true);
  scales[2 * block + 1] = from.getUint16(at + 2, true);
}

/** Q4_K and Q5_K begin alike: a scale, a bias, and a six-bit factor of each for eight runs. The bias is subtracted. */
function moveSixBitFactors(from: DataView, at: number, to: Arrays, block: number): void {
  moveScaleAndBias(from, at, to, block);
  const { subScales } = to;
  for (let run = 0, first = 16 * block; run < 4; run++, first += 2) {
    const scale = from.getUint8(at + 4 + run);
    const bias = from.getUint8(at + 8 + run);
    const later = from.getUint8(at + 12 + run);
    subScales[first] = scale & 63;
    subScales[first + 1] = -(bias & 63);
    subScales[first + 8] = (later & 15) | ((scale >> 6) << 4);
    subScales[first + 9] = -((later >> 4) | ((bias >> 6) << 4));
  }
}

/** 256 codes of this width lie in strips of 32 bytes, each holding as many runs as fit in a byte. */
function moveStrips(from: DataView, at: number, width: number, plane: Int32Array, block: number): void {
  for (let run = 0; run < 8; run++)
    moveField(from, at + 32 * ((run * width) >> 3), (run * width) & 7, width, plane, 8 * block + run);
}

const moveFourBits: BlockMover = (from, at, to, block) => {
  moveScale(from, at, to, block);
  moveNibbles(from, at + 2, to, block);
};

const NON_LINEAR_CODES = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

const PACKED: Record<string, Encoding> = {
  Q4_0: packed({ bits: 4, groupSize: 32, bias: false, zeroPoint: 8 }, 18, moveFourBits),
  Q4_1: packed({ bits: 4, groupSize: 32, bias: true }, 20, (from, at, to, block) => {
    moveScaleAndBias(from, at, to, block);
    moveNibbles(from, at + 4, to, block);
  }),
  Q5_0: packed({ bits: 5, groupSize: 32, bias: false, zeroPoint: 16 }, 22, (from, at, to, block) => {
    moveScale(from, at, to, block);
    moveFifthBits(from, at + 2, to, block);
    moveNibbles(from, at + 6, to, block);
  }),
  Q5_1: packed({ bits: 5, groupSize: 32, bias: true }, 24, (from, at, to, block) => {
    moveScaleAndBias(from, at, to, block);
    moveFifthBits(from, at + 4, to, block);
    moveNibbles(from, at + 8, to, block);
  }),
  Q8_0: packed({ bits: 8, groupSize: 32, bias: false, zeroPoint: 128 }, 34, (from, at, to, block) => {
    moveScale(from, at, to, block);
    for (let word = 0; word < 8; word++) to.low[8 * block + word] = from.getInt32(at + 2 + 4 * word, true) ^ 0x80808080;
  }),
  Q2_K: packed({ bits: 2, groupSize: 256, bias: true, subGroupSize: 16 }, 84, (from, at, to, block) => {
    for (let group = 0; group < 16; group++) {
      const factors = from.getUint8(at + group);
      to.subScales[32 * block + 2 * group] = factors & 15;
      to.subScales[32 * block + 2 * group + 1] = -(factors >> 4);
    }
    moveStrips(from, at + 16, 2, to.low, block);
    moveScaleAndBias(from, at + 80, to, block);
  }),
  Q3_K: packed({ bits: 3, groupSize: 256, bias: false, zeroPoint: 4, subGroupSize: 16 }, 110, (from, at, to, block) => {
    moveStrips(from, at, 1, to.high, block);
    moveStrips(from, at + 32, 2, to.low, block);
    for (let group = 0; group < 16; group++) {
      const low = (from.getUint8(at + 96 + (group & 7)) >> (4 * (group >> 3))) & 15;
      const high = (from.getUint8(at + 104 + (group & 3)) >> (2 * (group >> 2))) & 3;
      to.subScales[16 * block + group] = (low | (high << 4)) - 32;
    }
    moveScale(from, at + 108, to, block);
  }),
  Q4_K: packed({ bits: 4, groupSize: 256, bias: true, subGroupSize: 32 }, 144, (from, at, to, block) => {
    moveSixBitFactors(from, at, to, block);
    moveStrips(from, at + 16, 4, to.low, block);
  }),
  Q5_K: packed({ bits: 5, groupSize: 256, bias: true, subGroupSize: 32 }, 176, (from, at, to, block) => {
    moveSixBitFactors(from, at, to, block);
    moveStrips(from, at + 16, 1, to.high, block);
    moveStrips(from, at + 48, 4, to.low, block);
  }),
  Q6_K: packed(
    { bits: 6, groupSize: 256, bias: false, zeroPoint: 32, subGroupSize: 16 },
    210,
    (from, at, to, block) => {
      // Its low bits lie in strips of 64 bytes.
      for (let run = 0; run < 8; run++)
        moveField(from, at + 64 * (run >> 2) + 32 * (run & 1), 2 * (run & 2), 4, to.low, 8 * block + run);
      moveStrips(from, at + 128, 2, to.high, block);
      for (let group = 0; group < 16; group++) to.subScales[16 * block + group] = from.getInt8(at + 192 + group);
      moveScale(from, at + 208, to, block);
    },
  ),
  IQ4_NL: packed({ bits: 4, groupSize: 32, bias: false, codeTable: NON_LINEAR_CODES }, 18, moveFourBits),
  MXFP4: packed(MX_FP4, 17, (from, at, to, block) => {
    to.powers[block] = from.getUint8(at);
    moveNibbles(from, at + 1, to, block);
  }),
};

/** The tensor types that planrun reads. Each keeps its exact values on the device. */
export const GGUF_ENCODINGS: ReadonlyMap<string, Encoding> = new Map([...FLOAT_ENCODINGS, ...Object.entries(PACKED)]);

/** By number. A dash stands for one that is no longer in use. */
const TYPE_NAMES =
  `F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS
  I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3`.split(/\s+/);

export function ggufTypeName(type: number): string {
  return (TYPE_NAMES[type] ?? "-") === "-" ? `type ${type}` : TYPE_NAMES[type];
}
