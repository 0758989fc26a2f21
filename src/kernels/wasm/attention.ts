import { type DenseFormat, elementBytes } from "../../graph/format.js";
import { type Lines, range } from "../code.js";
import { type AttentionKernel, sharedHeads } from "../kernel.js";
import { loadElement, readEight, storeLanes } from "./decode.js";
import { add, get, hoistConstants, loop, max, min, mul, op, set, type WasmModule } from "./module.js";
import { combineFour, combineLanes, exp, splatLane } from "./vector.js";

/**
 * Causal attention with an online softmax, fused from scores to result. A unit is one row and the query heads that share
 * its reads of a KV head. Keys go four at a time from the first visible one, so a head's four scores are one vector.
 * The weighted values are summed in the result itself, which needs no other memory.
 */
const NO_SCORE = -1e30;

export function writeAttention(module: WasmModule, kernel: AttentionKernel): void {
  const { kvHeads, capacity, window, operands } = kernel;
  const [queries, keys, values, slots, positions, result] = kernel.ports;
  const size = operands[queries].columns;
  const heads = range(sharedHeads(kernel, kernel.geometry.shared_heads));
  const perRow = kernel.heads / heads.length;
  const four = range(4);
  const bytesOf = (operand: number): number => elementBytes(operands[operand].format as DenseFormat);
  /** The address of value `at` in a row of an operand. */
  const element = (operand: number, row: string): string =>
    add(
      module.address(operand, mul(row, operands[operand].columns * bytesOf(operand))),
      mul(get("at"), bytesOf(operand)),
    );
  const queryRow = (head: number): string => add(get("query"), head);
  const eachChunk = (body: (count: number) => Lines): Lines => [
    hoistConstants(loop("at", 0, size - (size % 8), 8, body(8))),
    size % 8 !== 0 && body(size % 8),
  ];

  /** Replaces a chunk of a head's result. */
  const update = (head: number, count: number, next: (old: string, half: number) => string): Lines => [
    set("target", element(result, queryRow(head))),
    range(Math.ceil(count / 4)).map((half) => [
      set("vnext", next(module.access("v128.load", result, get("target"), 16 * half), half)),
      storeLanes(module, result, get("target"), get("vnext"), count - 4 * half, 16 * half),
    ]),
  ];

  const locateKeys = four.map((key) => {
    const position = min(add(get("position"), key), get("last"));
    return set(
      `entry${key}`,
      add(get("base"), mul(window === undefined ? position : op("i32.rem_u", position, capacity), kvHeads)),
    );
  });
  const scoreKeys = [
    [0, 1],
    [2, 3],
  ].map((pair) => [
    heads.map((head) => pair.map((key) => set(`vdot${head}_${key}`, module.bits(0)))),
    eachChunk((count) => [
      pair.map((key) => readEight(module, keys, element(keys, get(`entry${key}`)), `vk${key}_`, count)),
      heads.map((head) => [
        readEight(module, queries, element(queries, queryRow(head)), "vq", count),
        pair.map((key) =>
          range(2).map((half) =>
            set(
              `vdot${head}_${key}`,
              module.multiplyAdd(get(`vq${half}`), get(`vk${key}_${half}`), get(`vdot${head}_${key}`)),
            ),
          ),
        ),
      ]),
    ]),
  ]);
  const advanceSoftmax = heads.map((head) => [
    combineFour(
      "vscores",
      "f32x4.add",
      four.map((key) => get(`vdot${head}_${key}`)),
    ),
    set(
      "vscores",
      op(
        "v128.bitselect",
        module.float(NO_SCORE),
        op("f32x4.mul", get("vscores"), module.float(kernel.scale)),
        get("vbeyond"),
      ),
    ),
    set("vraised", op("f32x4.pmax", get(`vbest${head}`), get("vscores"))),
    combineLanes("vraised", "f32x4.pmax"),
    set(`vkeep${head}`, exp(module, op("f32x4.sub", get(`vbest${head}`), get("vraised")))),
    set("vweights", exp(module, op("f32x4.sub", get("vscores"), get("vraised")))),
    set(`vbest${head}`, get("vraised")),
    set(`vtotal${head}`, module.multiplyAdd(get(`vtotal${head}`), get(`vkeep${head}`), get("vweights"))),
    four.map((key) => set(`vweight${head}_${key}`, splatLane(get("vweights"), key))),
  ]);
  const mixValues = eachChunk((count) => [
    four.map((key) => readEight(module, values, element(values, get(`entry${key}`)), `vv${key}_`)),
    heads.map((head) =>
      update(head, count, (old, half) =>
        four.reduce(
          (sum, key) => module.multiplyAdd(get(`vv${key}_${half}`), get(`vweight${head}_${key}`), sum),
          op("f32x4.mul", old, get(`vkeep${head}`)),
        ),
      ),
    ),
  ]);

  const nanoseconds = (rows: number): number =>
    (rows * kernel.heads * size * Math.min(capacity, window ?? capacity)) / 8;
  module.phase({ name: "attend", units: (rows) => rows * perRow, nanoseconds }, [
    set("query", mul(get("unit"), heads.length)),
    set("row", op("i32.div_u", get("unit"), perRow)),
    set(
      "base",
      add(
        mul(loadElement(module, slots, get("row")), capacity * kvHeads),
        op("i32.div_u", op("i32.rem_u", get("query"), kernel.heads), kernel.heads / kvHeads),
      ),
    ),
    set("last", loadElement(module, positions, get("row"))),
    heads.map((head) => [set(`vbest${head}`, module.float(NO_SCORE)), set(`vtotal${head}`, module.bits(0))]),
    eachChunk((count) => heads.map((head) => update(head, count, () => module.bits(0)))),
    loop("position", window === undefined ? 0 : max(add(get("last"), 1 - window), 0), add(get("last"), 1), 4, [
      locateKeys,
      set(
        "vbeyond",
        op("i32x4.gt_s", module.bits(0, 1, 2, 3), op("i32x4.splat", op("i32.sub", get("last"), get("position")))),
      ),
      scoreKeys,
      advanceSoftmax,
      mixValues,
    ]),
    heads.map((head) => combineLanes(`vtotal${head}`, "f32x4.add")),
    eachChunk((count) => heads.map((head) => update(head, count, (old) => op("f32x4.div", old, get(`vtotal${head}`))))),
  ]);
}
