import { type PackedFormat, type Plane, packedLayout } from "../../graph/format.js";
import { PlanrunError } from "../../host/errors.js";
import { type Lines, range } from "../code.js";
import { BUNDLE, BUNDLE_VALUES } from "../staging.js";
import { gatherScales } from "./decode.js";
import { add, get, loop, mul, op, set, type WasmModule } from "./module.js";
import type { StagedInput } from "./stage.js";
import { shuffle, transpose } from "./vector.js";

/**
 * Integer dot products of one packed weight row with several staged rows.
 *
 * Four blocks are taken at once and transposed, so that each 32-bit lane works on one block. Then no sum ever crosses
 * lanes, and the four scales are one vector. The codes are unpacked once for all the staged rows. A row that is not
 * whole bundles reads on into the next one, which the staged row's zeros cancel.
 */

/** Whether relaxed SIMD's 8-bit dot can take these codes: it wants 7 bits at most, and is no gain at 7. */
export function suitsNarrowDot({ bits, codeTable }: PackedFormat): boolean {
  return bits <= 6 && !codeTable;
}

/** Sets `vword<width>_<i>` to word i of each of four blocks. */
function loadPlane(module: WasmModule, operand: number, { width }: Plane): Lines {
  const name = `vword${width}_`;
  const raw = (index: number): string => get(`vraw${index}`);
  const loads = range(width).map((index) =>
    set(`vraw${index}`, module.access("v128.load", operand, get(`plane${width}`), 16 * index)),
  );
  if (width === 1) return [loads, set(`${name}0`, raw(0))];
  if (width === 2)
    return [
      loads,
      range(2).map((word) => set(`${name}${word}`, shuffle(raw(0), raw(1), [word, word + 2, word + 4, word + 6]))),
    ];
  const perBlock = width / 4;
  return [
    loads,
    range(perBlock).map((part) => [
      transpose(
        "vcolumn",
        range(4).map((block) => raw(block * perBlock + part)),
      ),
      range(4).map((word) => set(`${name}${4 * part + word}`, get(`vcolumn${word}`))),
    ]),
  ];
}

function tableVector(module: WasmModule, table: readonly number[]): string {
  if (table.length > 16 || table.some((level) => level !== (level << 24) >> 24)) {
    throw new PlanrunError("compile_failed", "the cpu backend takes code tables of at most 16 levels, each an i8");
  }
  return module.bits(...new Uint32Array(Int8Array.from(range(16), (code) => table[code] ?? 0).buffer));
}

/** Sets `vcodes<n>` to match vector n of a bundle's values: 8 of bytes, or 16 of the even and the odd bytes as i16. */
function unpackCodes(module: WasmModule, format: PackedFormat, planes: readonly Plane[], narrow: boolean): Lines {
  return range(8).map((quad) => {
    const codes = planes
      .map(({ width, shift }) => {
        const [word, by] = [get(`vword${width}_${quad % width}`), quad - (quad % width)];
        const shifted = by === shift ? word : op(by > shift ? "i32x4.shr_u" : "i32x4.shl", word, Math.abs(by - shift));
        return width === 8 ? word : op("v128.and", shifted, get(`vmask${width}`));
      })
      .reduce((a, b) => op("v128.or", a, b));
    if (narrow) return set(`vcodes${quad}`, codes);
    const bytes = get("vbytes");
    const { codeTable } = format;
    return [
      set("vbytes", codeTable ? op("i8x16.swizzle", tableVector(module, codeTable), codes) : codes),
      set(
        `vcodes${2 * quad}`,
        codeTable ? op("i16x8.shr_s", op("i16x8.shl", bytes, 8), 8) : op("v128.and", bytes, module.bits(0x00ff00ff)),
      ),
      set(`vcodes${2 * quad + 1}`, op(codeTable ? "i16x8.shr_s" : "i16x8.shr_u", bytes, 8)),
    ];
  });
}

function sumTree(instruction: string, terms: readonly string[]): string {
  const half = terms.length >> 1;
  return half === 0
    ? terms[0]
    : op(instruction, sumTree(instruction, terms.slice(0, half)), sumTree(instruction, terms.slice(half)));
}

/** The exact sums of code * value over some of a bundle's vectors, a block to a lane. */
function integerDot(
  format: PackedFormat,
  narrow: boolean,
  vectors: readonly number[],
  value: (vector: number) => string,
): string {
  const products = vectors.map((vector) =>
    op(narrow ? "i16x8.relaxed_dot_i8x16_i7x16_s" : "i32x4.dot_i16x8_s", value(vector), get(`vcodes${vector}`)),
  );
  if (!narrow) return sumTree("i32x4.add", products);
  const safe = Math.floor(32767 / (2 * 127 * (2 ** format.bits - 1)));
  const runs = range(Math.ceil(products.length / safe)).map((run) => products.slice(run * safe, (run + 1) * safe));
  return sumTree(
    "i32x4.add",
    runs.map((run) => op("i32x4.extadd_pairwise_i16x8_s", sumTree("i16x8.add", run))),
  );
}

/**
 * Sets `vsum<row>` to four partial sums of `weight_row` with the staged row at the address `x<row>`.
 */
export function packedDot(
  module: WasmModule,
  operand: number,
  format: PackedFormat,
  staged: StagedInput,
  rows: number,
): Lines {
  const { columns } = module.operands[operand];
  const { planes, scales } = packedLayout(format, module.operands[operand].rows, columns);
  const { narrow } = staged;
  const spans = range(Math.min(format.groupSize, format.subGroupSize ?? 32) === 16 ? 2 : 1);
  const perSpan = (narrow ? 8 : 16) / spans.length;
  const hasBias = format.bias || Boolean(format.zeroPoint);

  // For the commonest groups, the four blocks' scales come in one load.
  const adjacent = module.access("v128.load", operand, get("scales"));
  const pairs = format.bias ? adjacent : op("i32x4.extend_low_i16x8_u", adjacent);
  const words = { 32: pairs, 64: shuffle(pairs, pairs, [0, 0, 1, 1]), 128: shuffle(pairs, pairs, [0, 0, 0, 0]) }[
    format.groupSize
  ];
  const loadScales = spans.map((span) => [
    gatherScales(
      module,
      operand,
      format,
      range(4).map((block) => add(get("index"), 32 * block + 16 * span)),
      words,
    ),
    set(`vscale${span}`, get("vscale")),
    set(`vbias${span}`, get("vbias")),
  ]);

  // With several rows the sums live in globals. Each store then pins one row's arithmetic in place; V8 would otherwise
  // do all the loads first, and spill them.
  const sumName = (row: number): string => module.variable(`vrunning${row}`);
  const getSum = (row: number): string => (rows === 1 ? get("vsum0") : `(global.get ${sumName(row)})`);
  const setSum = (row: number, value: string): string =>
    rows === 1 ? set("vsum0", value) : `(global.set ${sumName(row)} ${value})`;
  const products = range(rows).map((row) => {
    const load = (offset: number): string =>
      module.access("v128.load", staged.operand, get("at"), staged.floatBytes + offset);
    return [
      set("at", add(get(`x${row}`), get("offset"))),
      spans.map((span) => {
        const dot = integerDot(
          format,
          narrow,
          range(perSpan).map((vector) => span * perSpan + vector),
          (vector) => load(BUNDLE.values + 16 * vector),
        );
        const before = hasBias
          ? module.multiplyAdd(
              get(`vbias${span}`),
              load(spans.length === 1 ? BUNDLE.sums : BUNDLE.halfSums[span]),
              getSum(row),
            )
          : getSum(row);
        return setSum(
          row,
          module.multiplyAdd(
            op("f32x4.convert_i32x4_s", dot),
            op("f32x4.mul", get(`vscale${span}`), load(BUNDLE.scales)),
            before,
          ),
        );
      }),
    ];
  });

  const pointers = [
    ...planes.map(({ width, offset, rowBytes }) => ({ name: `plane${width}`, offset, rowBytes, step: 16 * width })),
    { name: "scales", ...scales, step: (BUNDLE_VALUES * scales.rowBytes) / columns },
  ];
  return [
    planes.map(({ width, shift }) => set(`vmask${width}`, module.bits(((2 ** width - 1) << shift) * 0x01010101))),
    pointers.map(({ name, offset, rowBytes }) =>
      set(name, module.address(operand, add(mul(get("weight_row"), rowBytes), offset))),
    ),
    set("index", mul(get("weight_row"), columns)),
    range(rows).map((row) => setSum(row, module.bits(0))),
    loop("offset", 0, staged.bundles * staged.bundleBytes, staged.bundleBytes, [
      planes.map((plane) => loadPlane(module, operand, plane)),
      unpackCodes(module, format, planes, narrow),
      loadScales,
      products,
      pointers.map(({ name, step }) => set(name, add(get(name), step))),
      set("index", add(get("index"), BUNDLE_VALUES)),
    ]),
    rows > 1 && range(rows).map((row) => set(`vsum${row}`, getSum(row))),
  ];
}
