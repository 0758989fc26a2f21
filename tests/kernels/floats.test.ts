import { describe, expect, it } from "vitest";
import { loadGraph } from "../../src/engine/tasks/load.js";
import { GraphBuilder } from "../../src/graph/builder.js";
import { floatToHalf } from "../../src/graph/half.js";
import { bytesOf, lazyArray } from "../../src/graph/param.js";
import { Graph } from "../../src/node/index.js";
import { BACKEND_ENGINES, CPU_ENGINES, PATH_ENGINES, runGraph, WEBGPU } from "../support/devices.js";
import { planOf } from "../support/models.js";
import { seededRandom } from "../support/numbers.js";
import { watchedHost } from "../support/watched-host.js";
import { FORMATS, randomWeight } from "../support/weights.js";

// Whole numbers stay whole, and what is not finite never comes out as a number.

const { NaN: NAN, POSITIVE_INFINITY: INFINITY } = Number;
const range = (length) => [...Array(length).keys()];

/** `build` gets the graph and an input for each list, and gives the outputs by name. */
async function computed(engine, lists, build) {
  const graph = new GraphBuilder();
  const inputs = lists.map(({ length }, index) => graph.input(`x${index}`, [length]));
  for (const [name, value] of Object.entries(build(graph, ...inputs))) graph.output(name, value);
  const given = Object.fromEntries(lists.map((list, index) => [`x${index}`, Float32Array.from(list)]));
  const results = await runGraph(engine, graph, { inputs: given });
  return Object.fromEntries(Object.entries(results).map(([name, { data }]) => [name, [...data]]));
}

describe.each(BACKEND_ENGINES)("on $name", (engine) => {
  it("a whole power that an f32 holds is exact", async () => {
    const cases = [
      ...range(41).flatMap((base) => range(16).map((exponent) => [base - 20, exponent])),
      ...[
        [2, 127],
        [2, -20],
        [-1, 1001],
        [-1, 2 ** 30],
        [1, -999.5],
        [0, 300],
        [49, 0.5],
        [9, 2.5],
        [0, 0.3],
      ],
    ].filter(([x, y]) => Math.fround(x ** y) === x ** y);
    const { y } = await computed(engine, [cases.map(([x]) => x), cases.map(([, y]) => y)], (graph, ...both) => ({
      y: graph.apply("pow", both),
    }));
    expect(y).toEqual(cases.map(([x, y]) => x ** y));
  });

  it("every function keeps a NaN, on either side", async () => {
    const unary = ["relu", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "softplus", "silu", "gelu", "gelu_tanh"];
    const results = await computed(
      engine,
      [
        [2, NAN, 3, 1, -NAN],
        [1, 1, 1, 1, 1],
      ],
      (graph, x, ones) => ({
        ...Object.fromEntries(unary.map((op) => [op, graph.apply(op, [x])])),
        least: graph.apply("minimum", [ones, x]),
        greatest: graph.apply("maximum", [x, ones]),
        tested: graph.where(graph.apply("is_nan", [x]), 7, ones),
        peak: graph.reduce("max", x),
      }),
    );
    const { peak, tested, ...others } = results;
    for (const [name, values] of Object.entries(others))
      expect(values.map(Number.isNaN), name).toEqual([false, true, false, false, true]);
    expect([peak, tested]).toEqual([[NAN], [1, 7, 1, 1, 7]]);
  });

  it("a norm whose squares overflow gives NaN, and not zeros", async () => {
    const { y } = await computed(
      engine,
      [
        [3e19, 1, -3e19],
        [1, 1, 1],
      ],
      (graph, x, weight) => ({
        y: graph.apply("rms_norm", [x, weight], { epsilon: 1e-5 }),
      }),
    );
    expect(y).toEqual([NAN, NAN, NAN]);
  });

  it("an f16 param is read with its infinities and NaNs", async () => {
    const halves = Uint16Array.of(0x7bff, 0x7c00, 0xfc00, 0x7e00, floatToHalf(-2), 0x7c00);
    const graph = new GraphBuilder();
    graph.output("y", graph.add(graph.param("w", [6], "f16"), graph.input("x", [6])));
    const { y } = await runGraph(engine, graph, {
      inputs: { x: new Float32Array(6) },
      params: { w: lazyArray(halves, [6], "f16") },
    });
    expect([...y.data]).toEqual([65504, INFINITY, -INFINITY, NAN, -2, INFINITY]);
  });
});

it("whole quotients and roots are exact on a webgpu driver whose own are an ulp short", async () => {
  const shorten = (module) => ({
    ...module,
    code: module.code.replace(/let rough = (.*);/g, "let rough = ($1) * 0.9999999;"),
  });
  const graph = new Graph();
  const [a, b] = ["a", "b"].map((name) => graph.input(name, [300]));
  graph.output("quotient", graph.div(graph.mul(a, b), b));
  graph.output("root", graph.sqrt(graph.mul(a, a)));
  graph.output("third", graph.div(a, 301));
  const session = await loadGraph(watchedHost({ createShaderModule: shorten }).host, planOf({ device: WEBGPU }), {
    model: graph,
  });
  const [wholes, divisors] = [1, 7].map((step) => Float32Array.from(range(300), (at) => step * at + 1));
  const results = await session.run({ a: { shape: [300], data: wholes }, b: { shape: [300], data: divisors } });
  await session.dispose();
  expect([results.quotient.data, results.root.data]).toEqual([wholes, wholes]);
  // The driver is in fact spoilt.
  expect(results.third.data).not.toEqual(wholes.map((value) => value / 301));
});

function product(engine, w, x) {
  const graph = new GraphBuilder();
  graph.output("y", graph.apply("linear", [graph.input("x", [2, 64]), graph.param("w", w.shape, w.format)]));
  return runGraph(engine, graph, { inputs: { x }, params: { w } }).then(({ y }) => [...y.data]);
}

/** The weight, with the f16 at this byte offset replaced. */
const withHalf = (w, offset, bits) => ({
  ...w,
  async read(first, count, target) {
    await w.read(first, count, target);
    target.set(bytesOf(Uint16Array.of(bits)), offset);
  },
});

it.each([...PATH_ENGINES, ...CPU_ENGINES])(
  "rounded activations on $name keep a NaN and an infinity to their row",
  async (engine) => {
    const random = seededRandom(1);
    const w = randomWeight(random, FORMATS[3], 5, 64);
    for (const value of [NAN, -INFINITY]) {
      const y = await product(engine, w, random.floats(128).with(85, value));
      expect(y.map(Number.isFinite)).toEqual(range(10).map((at) => at < 5));
    }
  },
);

it.each(PATH_ENGINES.filter(({ feature }) => feature === "shader-f16"))(
  "a packed weight beyond f16 is not staged as a smaller one on $name",
  async (engine) => {
    const random = seededRandom(2);
    const y = await product(
      engine,
      withHalf(randomWeight(random, FORMATS[3], 5, 64), 160, floatToHalf(6e4)),
      random.floats(128),
    );
    expect(y.map(Number.isNaN)).toEqual(range(10).map((at) => at % 5 === 0));
  },
);

it.each([
  ["an f16 weight", "f16", 2 * (5 * 64 - 1), 0xfc00],
  ["a scale", FORMATS[3], 160, 0x7e00],
  ["a bias", FORMATS[3], 160 + 38, 0x7c00],
])(
  "cpu refuses %s that is not finite, which its matrix kernels would take for a number",
  async (_, format, offset, bits) => {
    const random = seededRandom(3);
    await expect(
      product(CPU_ENGINES[0], withHalf(randomWeight(random, format, 5, 64), offset, bits), random.floats(128)),
    ).rejects.toThrow('the tensor "w" has a value that is NaN or infinite');
  },
);
