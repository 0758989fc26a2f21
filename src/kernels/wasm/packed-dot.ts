import { BLOCK_CODES, type PackedFormat, type Plane, packedLayout } from "../../graph/format.js";
import { invariant, PlanrunError } from "../../host/errors.js";
import { type Lines, range } from "../code.js";
import { BUNDLE } from "../staging.js";
import { loadScales } from "./decode.js";
import { add, get, loop, mul, op, set, type WasmModule } from "./module.js";
import type { StagedInput } from "./stage.js";

/**
 * Integer dot products of a band of four packed weight rows with several staged rows.
 *
 * The band is stored interleaved, so each 32-bit lane of a load is one weight row's, and the staged values are
 * broadcast. Nothing is ever shuffled and no sum crosses lanes. A block's codes are unpacked once for all staged rows.
 */

/** Whether relaxed SIMD's 8-bit dot can take these codes: it wants 7 bits at most, and is no gain at 7. */
export function suitsNarrowDot({ bits, codeTable }: PackedFormat): boolean {
  return bits <= 6 && !codeTable;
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

/** The exact sums of code * value over some of a block's vectors, a weight row to a lane. */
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

/** The global in which `packedDot` leaves a staged row's four results. */
export function dotResult(module: WasmModule, row: number): string {
  return module.variable(`vresult${row}`);
}

/** Multiplies the weight rows of `band` with the staged rows at the addresses `x0`, `x1` and so on. */
export function packedDot(
  module: WasmModule,
  operand: number,
  format: PackedFormat,
  staged: StagedInput,
  rows: number,
): Lines {
  invariant(format.interleaved, "the cpu backend was given packed weights that are not interleaved");
  const { columns } = module.operands[operand];
  const { planes } = packedLayout(format, module.operands[operand].rows, columns);
  const { narrow } = staged;
  const spans = range(Math.min(format.groupSize, format.subGroupSize ?? 32) === 16 ? 2 : 1);
  const perSpan = (narrow ? 8 : 16) / spans.length;
  const hasBias = format.bias || Boolean(format.zeroPoint);

  // With several rows the sums stay in their globals. Each store then pins one row's arithmetic in place; V8 would
  // otherwise do all the loads first, and spill them.
  const getSum = (row: number): string => (rows === 1 ? get("vsum") : `(global.get ${dotResult(module, row)})`);
  const setSum = (row: number, value: string): string =>
    rows === 1 ? set("vsum", value) : `(global.set ${dotResult(module, row)} ${value})`;
  const products = range(rows).map((row) => {
    // The offset is added by hand: V8 does not fold it into a broadcast, and would keep a base for each in a register.
    const load = (offset: number): string =>
      module.access("v128.load32_splat", staged.operand, add(get("at"), staged.floatBytes + offset));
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

  const column = get("column");
  return [
    planes.map(({ width, shift, offset, rowBytes }) => [
      set(`vmask${width}`, module.bits(((2 ** width - 1) << shift) * 0x01010101)),
      set(`plane${width}`, module.address(operand, add(mul(get("band"), 4 * rowBytes), offset))),
    ]),
    range(rows).map((row) => setSum(row, module.bits(0))),
    loop("column", 0, columns, BLOCK_CODES, [
      planes.map(({ width }) => [
        range(width).map((word) =>
          set(`vword${width}_${word}`, module.access("v128.load", operand, get(`plane${width}`), 16 * word)),
        ),
        set(`plane${width}`, add(get(`plane${width}`), 16 * width)),
      ]),
      unpackCodes(module, format, planes, narrow),
      spans.map((span) => [
        loadScales(module, operand, format, add(column, 16 * span)),
        set(`vscale${span}`, get("vscale")),
        set(`vbias${span}`, get("vbias")),
      ]),
      // This block's lane of its bundle.
      set(
        "offset",
        add(mul(op("i32.shr_u", column, 7), staged.bundleBytes), op("i32.and", op("i32.shr_u", column, 3), 12)),
      ),
      products,
    ]),
    rows === 1 && `(global.set ${dotResult(module, 0)} ${getSum(0)})`,
  ];
}
