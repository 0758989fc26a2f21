import { describe, expect, it } from "vitest";
import { GraphBuilder } from "../../src/graph/builder.js";
import { floatToHalf, halfToFloat } from "../../src/graph/half.js";
import { rowTable } from "../../src/graph/ops/attention.js";
import { byteEntryOf } from "../../src/graph/ops/sequence.js";
import {
  BACKEND_ENGINES,
  CPU_ENGINES,
  compileGraph,
  ENGINES,
  REFERENCE_ENGINE,
  runGraph,
  withProgram,
} from "../support/devices.js";
import { shareOf } from "../support/effort.js";
import { relativeError, seededRandom } from "../support/numbers.js";

const SHAPES = [
  { heads: 6, kvHeads: 2, size: 16, format: "f16", length: 150 },
  { heads: 2, kvHeads: 2, size: 7, format: "f16", length: 21 },
  { heads: 4, kvHeads: 1, size: 10, format: "f32", length: 70, window: 9 },
  { heads: 1, kvHeads: 1, size: 136, format: "f16", length: 37 },
  { heads: 4, kvHeads: 2, size: 44, format: "i32", length: 50, window: 40, exact: true },
  // In a cache this long, keys are split.
  { heads: 3, kvHeads: 1, size: 12, format: "f16", length: 140, capacity: 600 },
];
const CHUNK = 32;

function attentionGraph({ heads, kvHeads, size, format, length, window, capacity = length, ring = window + CHUNK }) {
  const graph = new GraphBuilder();
  const [slots, positions] = [graph.input("slots", ["rows"], "i32"), graph.input("positions", ["rows"], "i32")];
  const width = { f32: size, f16: size + (size % 2), i32: byteEntryOf(size).words }[format];
  const shape = [2, window ? ring : capacity, kvHeads, width];
  const stored = (heads) => (format === "i32" ? graph.apply("pack_bytes", [heads]) : heads);
  const cached = (name) =>
    graph.apply("cache_write", [
      graph.leaf({ kind: "state", name: `${name}s` }, shape, format),
      stored(graph.input(name, ["rows", kvHeads, size])),
      slots,
      positions,
    ]);
  const queries = graph.input("query", ["rows", heads, size]);
  const table = rowTable(graph, "rows", {
    sequence: slots,
    first: 0,
    last: positions,
    biasRow: 0,
  });
  graph.output("y", graph.apply("attention", [queries, cached("key"), cached("value"), table], { scale: 1.3, window }));
  return graph;
}

/** Two sequences, fed `chunk` rows at a time. Their rows take turns, `run` at a time. */
function attend(engine, shape, seed, chunk, { spoil, options, run = 1 } = {}) {
  const random = seededRandom(seed);
  const rows = 2 * shape.length;
  // Values that the cache holds exactly, since drivers round differently.
  const draw = (width) =>
    shape.exact
      ? random.levels((rows * width) / shape.size, shape.size)
      : random.floats(rows * width).map((value) => halfToFloat(floatToHalf(value)));
  const all = {
    slots: Int32Array.from({ length: rows }, (_, row) => Math.floor(row / run) % 2),
    positions: Int32Array.from({ length: rows }, (_, row) => Math.floor(row / run / 2) * run + (row % run)),
    query: draw(shape.heads * shape.size),
    key: draw(shape.kvHeads * shape.size),
    value: draw(shape.kvHeads * shape.size),
  };
  spoil?.(all);
  const program = compileGraph(engine, attentionGraph(shape), {
    options,
    binding: { dims: { rows: CHUNK }, runtime: ["rows"] },
  });
  return withProgram(engine.profile, program, new Map(), async (executor) => {
    const results = [];
    for (let from = 0; from < rows; from += chunk) {
      const to = Math.min(rows, from + chunk);
      const inputs = Object.entries(all).map(([name, data]) => [
        name,
        data.slice((from * data.length) / rows, (to * data.length) / rows),
      ]);
      results.push(
        ...(await executor.run(program.variants[0], { dims: { rows: to - from }, inputs: Object.fromEntries(inputs) }))
          .y.data,
      );
    }
    return results;
  });
}

describe.each(ENGINES.map((engine, seed) => ({ ...engine, seed })))("attention on $name", (engine) => {
  const random = seededRandom(engine.seed);
  const kvHeads = random.integer(1, 3);
  const drawn = {
    heads: kvHeads * random.integer(1, 5),
    kvHeads,
    size: random.integer(1, 40),
    format: random.pick(["f16", "f32"]),
    length: random.integer(1, 90),
  };

  it.each(shareOf([...SHAPES, drawn], { ...engine, seed: engine.seed + 1 }, 3))(
    "equals the reference for %j, and does not depend on the chunks",
    async (shape) => {
      const actual = await attend(engine, shape, engine.seed, CHUNK);
      expect(
        relativeError(actual, await attend(REFERENCE_ENGINE, { ...shape, format: "f32" }, engine.seed, CHUNK)),
      ).toBeLessThan(2e-5);
      expect(await attend(engine, shape, engine.seed, 13)).toEqual(actual);
      // One sequence after the other, so that rows of one tile share their keys.
      const inTurn = (own, chunk, format = shape.format) =>
        attend(own, { ...shape, format }, engine.seed, chunk, { run: shape.length });
      const together = await inTurn(engine, CHUNK);
      expect(relativeError(together, await inTurn(REFERENCE_ENGINE, CHUNK, "f32"))).toBeLessThan(2e-5);
      expect(await inTurn(engine, 13)).toEqual(together);
    },
  );
});

describe.each([
  ...shareOf(
    ENGINES.map((engine, seed) => ({ ...engine, seed })),
    { name: "webgpu", seed: 0 },
    3,
  ),
  { ...CPU_ENGINES[0], name: "cpu, expanded", seed: 0, options: { kernelDispatch: "force_common" } },
])("a value that the cache cannot hold, on $name,", (engine) => {
  it.each([
    ["key", 1e5, { ...SHAPES[1], length: 6 }],
    ["value", -1e5, { ...SHAPES[1], length: 6 }],
    ["key", Number.NaN, { ...SHAPES[5], length: 70 }],
    ["value", Number.NaN, { ...SHAPES[4], length: 6 }],
    ["key", Number.NEGATIVE_INFINITY, { ...SHAPES[4], length: 6 }],
  ])("makes a NaN of each head that sees a %s of %d, and of no other", async (name, value, shape) => {
    const { heads, kvHeads, size } = shape;
    // The first value of the last KV head, at position 2 of the second sequence.
    const spoil = (all) => all[name].fill(value, (6 * kvHeads - 1) * size, (6 * kvHeads - 1) * size + 1);
    const results = await attend(engine, shape, 1, CHUNK, { spoil, options: engine.options });
    for (let query = 0; query < results.length / size; query++) {
      const row = Math.floor(query / heads);
      const sees = row % 2 === 1 && row >= 5 && query % heads >= heads - heads / kvHeads;
      expect(results.slice(query * size, (query + 1) * size).some(Number.isNaN), `query ${query}`).toBe(sees);
    }
  });
});

it("in a tile of queries on webgpu, a NaN reaches no row before its own", async () => {
  const engine = ENGINES.find(({ name }) => name === "webgpu, hardware prefill");
  const shape = { ...SHAPES[1], length: 6 };
  const width = shape.heads * shape.size;
  const spoil = ({ value }) => value.fill(Number.NaN, 3 * width, 3 * width + 1);
  const results = await attend(engine, shape, 1, CHUNK, { spoil, run: shape.length });
  expect(results.flatMap((value, at) => (Number.isNaN(value) ? at / width : []))).toEqual([3, 4, 5]);
});

it("the expansion's bits do not depend on the size of a window's ring", async () => {
  const options = { kernelDispatch: "force_common" };
  const [small, large] = [41, 54].map((ring) => ({ ...SHAPES[2], ring }));
  const results = await attend(CPU_ENGINES[0], small, 1, CHUNK, { options });
  expect(await attend(CPU_ENGINES[0], large, 1, CHUNK, { options })).toEqual(results);
  expect(relativeError(results, await attend(REFERENCE_ENGINE, small, 1, CHUNK))).toBeLessThan(2e-5);
});

it.each(BACKEND_ENGINES)(
  "cache_write on $name stores each row at its slot and position, and a NaN for a value beyond f16",
  async (engine) => {
    const graph = new GraphBuilder();
    const state = graph.leaf({ kind: "state", name: "state" }, [2, 3, 2], "f16");
    const inputs = [
      graph.input("values", [2, 2]),
      graph.input("slots", [2], "i32"),
      graph.input("positions", [2], "i32"),
    ];
    graph.output("y", graph.apply("cache_write", [state, ...inputs]));
    const { y } = await runGraph(engine, graph, {
      inputs: {
        values: Float32Array.of(1.5, -65519, 65520, -1e9),
        slots: Int32Array.of(1, 0),
        positions: Int32Array.of(2, 4),
      },
    });
    expect([...y.data]).toEqual([0, 0, Number.NaN, Number.NaN, 0, 0, 0, 0, 0, 0, 1.5, -65504]);
  },
);
