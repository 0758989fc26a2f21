import { type Lines, range } from "../code.js";
import { BUNDLE, BUNDLE_VALUES, type Staging } from "../staging.js";
import { firstLanes, loadRun } from "./decode.js";
import { add, get, loop, mul, op, set, type WasmModule } from "./module.js";
import { combineFour, shuffle, splatLane } from "./vector.js";

/** A linear kernel's staged input. `../staging.ts` has the layout. */
export interface StagedInput extends Staging {
  /** The scratch operand that holds it. */
  readonly operand: number;
  readonly depth: number;
  /** Values are i8, for relaxed SIMD's 8-bit dot product. Otherwise they are i16. */
  readonly narrow: boolean;
  readonly bundleBytes: number;
}

/** Adding this to a small float leaves the nearest integer in its low bits. */
const ROUNDER = 1.5 * 2 ** 23;

/** Quantizes the 128 values from `index`, of which `count` exist, into the bundle at `target`. */
function quantizeBundle(module: WasmModule, input: number, { operand, narrow }: StagedInput, count: number): Lines {
  // 32766 is a multiple of 127, so what i8 holds exactly, i16 does too.
  const limit = narrow ? 127 : 32766;
  const value = (block: number, quad: number): string => {
    const at = 32 * block + 4 * quad;
    return firstLanes(module, loadRun(module, input, add(get("index"), at)), count - at);
  };
  const store = (offset: number, vector: string): string =>
    module.access("v128.store", operand, get("target"), offset, vector);
  const sumOf = (total: string): string => op("f32x4.mul", op("f32x4.convert_i32x4_s", total), get("vscales"));
  // As integers, magnitudes keep their order and a NaN is the greatest, so that it reaches the result.
  const peaks = range(4).map((block) =>
    set(
      `vpeak${block}`,
      range(8)
        .map((quad) => op("f32x4.abs", value(block, quad)))
        .reduce((a, b) => op("i32x4.max_s", a, b)),
    ),
  );
  const quads = range(8).map((quad) => {
    const levels = range(4).map((block) =>
      op(
        "i32x4.sub",
        op("f32x4.add", op("f32x4.mul", value(block, quad), get(`vinverse${block}`)), module.float(ROUNDER)),
        module.float(ROUNDER),
      ),
    );
    const [low, high] = [get("vlow"), get("vhigh")];
    const vectors = narrow
      ? [op("i8x16.narrow_i16x8_s", low, high)]
      : range(2).map((odd) =>
          shuffle(
            low,
            high,
            range(8).map((index) => 2 * index + odd),
            2,
          ),
        );
    const total = `vtotal${quad >> 2}`;
    return [
      set("vlow", op("i16x8.narrow_i32x4_s", levels[0], levels[1])),
      set("vhigh", op("i16x8.narrow_i32x4_s", levels[2], levels[3])),
      vectors.map((vector, part) => [
        set("vlevels", vector),
        store(BUNDLE.values + 16 * (quad * vectors.length + part), get("vlevels")),
        set(
          total,
          op(
            "i32x4.add",
            get(total),
            op(
              "i32x4.extadd_pairwise_i16x8_s",
              narrow ? op("i16x8.extadd_pairwise_i8x16_s", get("vlevels")) : get("vlevels"),
            ),
          ),
        ),
      ]),
    ];
  });
  return [
    peaks,
    combineFour(
      "vpeaks",
      "i32x4.max_s",
      range(4).map((block) => get(`vpeak${block}`)),
    ),
    set("vscales", op("f32x4.div", get("vpeaks"), module.float(limit))),
    set("vinverses", op("f32x4.div", module.float(limit), op("f32x4.pmax", get("vpeaks"), module.float(1e-30)))),
    range(4).map((block) => set(`vinverse${block}`, splatLane(get("vinverses"), block))),
    range(2).map((half) => set(`vtotal${half}`, module.bits(0))),
    quads,
    store(BUNDLE.scales, get("vscales")),
    // Sums of the quantized values, not of the originals: a bias must cancel against the very products that are made.
    range(2).map((half) => store(BUNDLE.halfSums[half], sumOf(get(`vtotal${half}`)))),
    store(BUNDLE.sums, sumOf(op("i32x4.add", get("vtotal0"), get("vtotal1")))),
  ];
}

/** The first phase of a linear kernel. A unit is a row, which is quantized on its own. */
export function writeStaging(module: WasmModule, input: number, staged: StagedInput, rowsPerInput: number): void {
  const { operand, depth, floatBytes, bundles, bundleBytes, rowBytes } = staged;
  const whole = depth - (depth % 4);
  const copy = (at: string | number, count: number): string =>
    module.access(
      "v128.store",
      operand,
      add(get("row_start"), mul(at, 4)),
      0,
      firstLanes(module, loadRun(module, input, add(get("first"), at)), count),
    );
  const quantize = (bundle: string | number, count: number): Lines => [
    set("index", add(get("first"), mul(bundle, BUNDLE_VALUES))),
    set("target", add(add(get("row_start"), floatBytes), mul(bundle, bundleBytes))),
    quantizeBundle(module, input, staged, count),
  ];
  const full = Math.floor(depth / BUNDLE_VALUES);
  module.phase(
    { name: "stage", units: (rows) => rows / rowsPerInput, nanoseconds: (rows) => (rows * depth) / rowsPerInput / 2 },
    [
      set("first", mul(get("unit"), depth)),
      set("row_start", module.address(operand, mul(get("unit"), rowBytes))),
      floatBytes > 0 && [
        loop("at", 0, whole, 4, copy(get("at"), 4)),
        range((floatBytes / 4 - whole) / 4).map((rest) => copy(whole + 4 * rest, depth - whole - 4 * rest)),
      ],
      bundles > 0 && full > 0 && loop("bundle", 0, full, 1, quantize(get("bundle"), BUNDLE_VALUES)),
      bundles > full && quantize(full, depth % BUNDLE_VALUES),
    ],
  );
}
