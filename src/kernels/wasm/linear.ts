import { type DenseFormat, elementBytes, isPacked, type PackedFormat } from "../../graph/format.js";
import { invariant } from "../../host/errors.js";
import { type Lines, range } from "../code.js";
import type { LinearKernel, Section } from "../kernel.js";
import { BUNDLE, stagingOf } from "../staging.js";
import { readEight } from "./decode.js";
import { add, call, get, loop, min, mul, op, set, type WasmModule, when } from "./module.js";
import { packedDot, suitsNarrowDot } from "./packed-dot.js";
import { BodyWriter } from "./scalar.js";
import { type StagedInput, writeStaging } from "./stage.js";
import { combineFour, splatLane } from "./vector.js";

/**
 * Mat-vec and mat-mat. A unit is a block of columns by a block of rows: its weights stay in the first-level cache while
 * the staged rows pass by, a tile at a time. Four columns are finished together, so the epilogue runs on vectors. Every
 * row of a tile has the same arithmetic, so a result does not depend on the tile, the unit or the thread.
 */
const BLOCK_COLUMNS = 16;
const BLOCK_ROWS = 128;
/** With four weight rows, more sums than this many rows' would not fit x86's 16 vector registers. */
const FLOAT_TILE_ROWS = 2;

/** Sets `vpart<lane>_<row>` to four partial sums of the weight row `weight_row<lane>` with the staged row at `x<row>`. */
function floatDots(module: WasmModule, operand: number, staged: StagedInput, rows: number): Lines {
  const size = elementBytes(module.operands[operand].format as DenseFormat);
  const { depth } = staged;
  const whole = depth - (depth % 8);
  const step = (count: number): Lines => [
    range(rows).map((row) => readEight(module, staged.operand, add(get(`x${row}`), mul(get("at"), 4)), `vx${row}_`)),
    range(4).map((lane) => [
      readEight(module, operand, add(get(`weights${lane}`), mul(get("at"), size)), "vw", count),
      range(rows).map((row) =>
        range(2).map((half) =>
          set(
            `vpart${lane}_${row}`,
            module.multiplyAdd(get(`vw${half}`), get(`vx${row}_${half}`), get(`vpart${lane}_${row}`)),
          ),
        ),
      ),
    ]),
  ];
  return [
    range(4).map((lane) => [
      set(`weights${lane}`, module.address(operand, mul(get(`weight_row${lane}`), depth * size))),
      range(rows).map((row) => set(`vpart${lane}_${row}`, module.bits(0))),
    ]),
    loop("at", 0, whole, 8, step(8)),
    whole < depth && step(depth - whole),
  ];
}

/** The same, a weight row at a time, through globals. */
function packedDots(
  module: WasmModule,
  operand: number,
  format: PackedFormat,
  staged: StagedInput,
  rows: number,
): Lines {
  const xs = range(rows).map((row) => `x${row}`);
  const result = (row: number): string => module.variable(`vresult${row}`);
  const name = module.func(`dot${operand}_${rows}`, ["weight_row", ...xs], undefined, () => [
    packedDot(module, operand, format, staged, rows),
    range(rows).map((row) => `(global.set ${result(row)} ${get(`vsum${row}`)})`),
  ]);
  return range(4).map((lane) => [
    call(name, get(`weight_row${lane}`), ...xs.map(get)),
    range(rows).map((row) => set(`vpart${lane}_${row}`, `(global.get ${result(row)})`)),
  ]);
}

/** Declares the function that does one section's units. */
function writeSection(
  module: WasmModule,
  { columns, taps, body }: Section,
  index: number,
  staged: StagedInput,
  mostRows: number,
): string {
  const formats = taps.map(({ operand }) => module.operands[operand].format);
  const tile = range(formats.every(isPacked) ? mostRows : Math.min(mostRows, FLOAT_TILE_ROWS));
  const epilogue = (wide: boolean): string =>
    module.func(
      `epilogue${index}_${wide ? "four" : "one"}`,
      ["row", "column", ...taps.map((_, tap) => `vtap${tap}`)],
      undefined,
      () => new BodyWriter(module, body.code, wide).run(body),
    );

  const dots = taps.map(({ operand, weightRow }, tap) => {
    const format = formats[tap];
    const locate = new BodyWriter(module, body.code, false);
    return [
      range(4).map((lane) => [
        set("column", min(add(get("four"), lane), columns - 1)),
        locate.evaluate([weightRow]),
        set(`weight_row${lane}`, locate.lane(weightRow, 0)),
      ]),
      isPacked(format)
        ? packedDots(module, operand, format, staged, tile.length)
        : floatDots(module, operand, staged, tile.length),
      tile.map((row) =>
        combineFour(
          `vtap${tap}_${row}`,
          "f32x4.add",
          range(4).map((lane) => get(`vpart${lane}_${row}`)),
        ),
      ),
    ];
  });
  const finish = tile.map((row) => {
    const at = add(get("first_row"), row);
    const sums = taps.map((_, tap) => get(`vtap${tap}_${row}`));
    const four = columns >= 4 && call(epilogue(true), at, get("four"), ...sums);
    const few = range(columns % 4).map((lane) =>
      call(epilogue(false), at, add(get("four"), lane), ...sums.map((sum) => splatLane(sum, lane))),
    );
    return when(
      op("i32.lt_s", at, get("end_row")),
      few.length === 0 ? four : when(op("i32.le_s", get("four"), columns - 4), four, few),
    );
  });

  return module.func(`section${index}`, ["block", "start_row", "end_row"], undefined, () => [
    set("start", mul(get("block"), BLOCK_COLUMNS)),
    set("end", min(add(get("start"), BLOCK_COLUMNS), columns)),
    loop("first_row", get("start_row"), get("end_row"), tile.length, [
      tile.map((row) =>
        set(
          `x${row}`,
          module.address(
            staged.operand,
            mul(min(add(get("first_row"), row), add(get("end_row"), -1)), staged.rowBytes),
          ),
        ),
      ),
      loop("four", get("start"), get("end"), 4, [dots, finish]),
    ]),
  ]);
}

export function writeLinear(module: WasmModule, kernel: LinearKernel): void {
  const { sections, geometry, operands, staged: operand } = kernel;
  invariant(operand !== undefined, "a linear kernel for the cpu has no staging space");
  const depth = operands[kernel.input].columns;
  const formats = sections.flatMap(({ taps }) => taps.map((tap) => operands[tap.operand].format));
  const narrow = module.relaxedSimd && formats.filter(isPacked).every(suitsNarrowDot);
  const staged = {
    ...stagingOf(depth, formats),
    operand,
    depth,
    narrow,
    bundleBytes: narrow ? BUNDLE.values + 128 : BUNDLE.mostBytes,
  };
  writeStaging(module, kernel.input, staged);

  const tileRows = Math.min(kernel.rows.bound, geometry.style === "direct" ? geometry.columns : 4);
  let blocks = 0;
  const branches = sections.map((section, index) => {
    const start = blocks;
    blocks += Math.ceil(section.columns / BLOCK_COLUMNS);
    const run = call(
      writeSection(module, section, index, staged, tileRows),
      add(get("block"), -start),
      get("start_row"),
      get("end_row"),
    );
    return when(op("i32.lt_s", get("block"), blocks), [run, "(return)"]);
  });
  const weightRows = sections.reduce((sum, { columns, taps }) => sum + columns * taps.length, 0);
  module.phase(
    {
      name: "multiply",
      units: (rows) => blocks * Math.ceil(rows / BLOCK_ROWS),
      nanoseconds: (rows) => (rows * weightRows * depth) / 20,
    },
    [
      set("block", op("i32.rem_u", get("unit"), blocks)),
      set("start_row", mul(op("i32.div_u", get("unit"), blocks), BLOCK_ROWS)),
      set("end_row", min(add(get("start_row"), BLOCK_ROWS), get("rows"))),
      branches,
    ],
  );
}
