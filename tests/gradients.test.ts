import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { GraphBuilder } from "../src/graph/builder.js";
import { elementCount } from "../src/graph/dim.js";
import { OPS } from "../src/graph/ops/index.js";
import { CompilePipeline, Graph } from "../src/node/index.js";
import fixture from "./fixtures/ops.json";
import { BACKEND_ENGINES, REFERENCE_ENGINE, withProgram } from "./support/devices.js";
import { runs } from "./support/effort.js";
import { randomGraph } from "./support/random-graph.js";

/** A loss that every element of `values` counts in, each by another amount. */
function addLoss(graph, values) {
  const terms = values.map((value) => {
    const count = elementCount(value.shape);
    const places = graph.apply("cast", [graph.apply("arange", [], { length: count })], { dtype: "f32" });
    const weights = graph.apply("tanh", [graph.sub(graph.mul(places, 0.13), 1.1)]);
    return graph.apply("sum", [graph.mul(graph.reshape(value, [count]), weights)], { axes: [0] });
  });
  graph.output(
    "loss",
    terms.reduce((sum, term) => graph.add(sum, term)),
  );
  return { stage: "mir", graph: graph.toJSON() };
}

async function gradientsOn({ profile }, module, { params, inputs = {}, dims }, wrt) {
  const pipeline = new CompilePipeline(profile);
  const { backward, gradients } = pipeline.compileTraining(module, wrt);
  const program = pipeline.specializeLir(backward, { dims });
  const outputs = await withProgram(profile, program, new Map(Object.entries(params)), (executor) =>
    executor.run(program.variants[0], { inputs }),
  );
  return Object.fromEntries(Object.entries(gradients).map(([name, output]) => [name, outputs[output].data]));
}

/** Checks each gradient against central differences, except at a kink. Gives the share of elements that it checked. */
async function expectDifferences(module, { params, inputs = {}, dims }, gradients, most = 40) {
  const { profile } = REFERENCE_ENGINE;
  const pipeline = new CompilePipeline(profile);
  const program = pipeline.specializeLir(pipeline.compileModule(module), { dims });
  const lossAt = (changes) =>
    withProgram(
      profile,
      program,
      new Map(Object.entries({ ...params, ...changes })),
      async (executor) => (await executor.run(program.variants[0], { inputs })).loss.data[0],
    );
  const middle = await lossAt({});
  let [checked, tried] = [0, 0];
  for (const [name, gradient] of Object.entries(gradients)) {
    for (let at = 0; at < gradient.length; at += Math.ceil(gradient.length / most)) {
      const value = params[name][at];
      const step = 2 ** -8 * Math.max(1, Math.abs(value));
      const [above, below] = [
        await lossAt({ [name]: params[name].with(at, value + step) }),
        await lossAt({ [name]: params[name].with(at, value - step) }),
      ];
      const [slope, noise] = [(above - below) / (2 * step), (4e-7 * (1 + Math.abs(middle))) / step];
      tried++;
      if (!(Math.abs(above + below - 2 * middle) / step < 4 * noise + 0.02 * Math.max(Math.abs(slope), 0.1))) continue;
      expect(Math.abs(gradient[at] - slope), `${name}[${at}]`).toBeLessThan(4 * noise + 2e-3 + 0.01 * Math.abs(slope));
      checked++;
    }
  }
  return checked / tried;
}

const NO_GRADIENT = ["attention", "stop_gradient", "take", "patches", "floor"];
const CASES = fixture.cases.filter(
  ({ op, inputs, expected }) =>
    !NO_GRADIENT.includes(op) &&
    expected.dtype === "f32" &&
    expected.data.length > 0 &&
    inputs.some(({ dtype, data }) => dtype === "f32" && data.length > 0),
);

it("covers every op that has a rule", () => {
  const covered = new Set([
    ...CASES.map(({ op }) => op),
    "stop_gradient",
    "guard",
    "constant",
    "less",
    "equal",
    "cast",
    "floor",
    "is_nan",
  ]);
  expect(Object.keys(OPS).filter((op) => OPS[op].gradient && !covered.has(op))).toEqual([]);
});

it.each(CASES)("the gradient of $op $attrs equals finite differences", async ({ op, attrs, inputs }) => {
  const graph = new GraphBuilder();
  const operands = inputs.map(({ shape, dtype }, index) => graph.param(`x${index}`, shape, dtype));
  const module = addLoss(graph, [graph.apply(op, operands, attrs)]);
  const params = Object.fromEntries(
    inputs.map(({ dtype, data }, index) => [`x${index}`, (dtype === "f32" ? Float32Array : Int32Array).from(data)]),
  );
  const gradients = await gradientsOn(
    REFERENCE_ENGINE,
    module,
    { params },
    inputs.flatMap(({ dtype }, index) => (dtype === "f32" ? `x${index}` : [])),
  );
  expect(await expectDifferences(module, { params }, gradients)).toBeGreaterThan(0.6);
});

function randomCase(seed) {
  const { graph, last, ...data } = randomGraph(seed, 10);
  const bias = graph.param("bias", []);
  return {
    module: addLoss(graph, [graph.mul(last, bias)]),
    data: { ...data, params: { ...data.params, bias: Float32Array.of(0.7) } },
  };
}

it("the gradients of random graphs equal finite differences", () =>
  fc.assert(
    fc.asyncProperty(fc.nat(), async (seed) => {
      const { module, data } = randomCase(seed);
      expect(
        await expectDifferences(module, data, await gradientsOn(REFERENCE_ENGINE, module, data), 4),
      ).toBeGreaterThan(0.4);
    }),
    { seed: 3, numRuns: runs(40, 300), endOnFailure: true },
  ));

it.each(BACKEND_ENGINES.slice(1))("the gradients of random graphs on $name equal the reference's", async (engine) => {
  for (let seed = 0; seed < runs(2, 12); seed++) {
    const { module, data } = randomCase(seed);
    const [expected, actual] = [
      await gradientsOn(REFERENCE_ENGINE, module, data),
      await gradientsOn(engine, module, data),
    ];
    for (const [name, values] of Object.entries(expected))
      for (const [at, value] of values.entries())
        expect(Math.abs(actual[name][at] - value)).toBeLessThan(1e-4 * (1 + Math.abs(value)));
  }
});

describe("through control flow", () => {
  const gradientOf = async (build, ...values) => {
    const graph = new Graph();
    graph.output("loss", graph.sum(build(graph, graph.param("w", [values.length]))));
    return [...(await gradientsOn(REFERENCE_ENGINE, graph, { params: { w: Float32Array.from(values) } })).w];
  };

  it("a branch that is not taken gives none, though its own is NaN", async () => {
    const build = (graph, w) =>
      graph.if(
        graph.less(graph.sum(w), 0),
        () => graph.mul(w, 3),
        () => graph.sqrt(w),
      );
    expect(await gradientOf(build, -4)).toEqual([3]);
    expect(await gradientOf(build, 4)).toEqual([0.25]);
  });

  it("a loop gives that of the iterations that ran", async () => {
    const build = (graph, w) =>
      graph.while(
        w,
        (x) => graph.less(graph.sum(x), 20),
        (x) => graph.mul(x, w),
        { maxIterations: 6 },
      );
    expect(await gradientOf(build, 3)).toEqual([27]);
    expect(await gradientOf(build, 1)).toEqual([7]);
  });

  it("stopGradient gives none, and ties share one", async () => {
    expect(await gradientOf((graph, w) => graph.mul(w, graph.stopGradient(w)), 5)).toEqual([5]);
    expect(await gradientOf((graph, w) => graph.max(w, { keepDims: true }), 2, 1, 2)).toEqual([0.5, 0, 0.5]);
  });
});

it("forward, backward and step share their slots, and no activation lies among the weights", () => {
  const graph = new Graph();
  const [w, v] = [graph.param("w", [4, 8]), graph.param("v", [8, 2])];
  graph.output(
    "loss",
    graph.mean(graph.matmul(graph.relu(graph.matmul(graph.input("x", ["n", 4]), w)), v), { axis: "all" }),
  );
  const pipeline = new CompilePipeline("webgpu");
  const { forward, backward, step } = pipeline.compileTraining(graph, ["w"], {
    optimizer: { kind: "adamw", learningRate: 1 },
  });
  const variants = [forward, backward, step].map(
    (template) => pipeline.specializeLir(template, { dims: { n: 3 } }).variants[0],
  );
  for (const { manifest, lifetimes } of variants) {
    expect(manifest.params).toEqual(variants[0].manifest.params);
    expect(lifetimes.filter(({ region }) => manifest.params.some((param) => param.region === region))).toEqual([]);
  }
  expect(variants[1].manifest.outputs.map(({ name, shape }) => [name, shape])).toEqual([
    ["loss", []],
    ["gradient:w", [4, 8]],
  ]);
  expect(pipeline.optimizeBackward(pipeline.lowerHir(graph), ["w"]).groups).toEqual(backward.groups);
});

it.each([
  [["nope"], {}, /"nope", which is not a param/],
  [["x"], {}, /"x", which is not a param/],
  [["idle"], {}, /"idle", which "loss" has no gradient for/],
  [["frozen"], {}, /"frozen", which "loss" has no gradient for/],
  [["count"], {}, /"count", which is i32/],
  [[], {}, /one or more/],
  [["w"], { loss: "y" }, /must be one f32, but is f32\[3\]/],
  [["w"], { loss: "los" }, /no output "los"/],
])("refuses wrt %j with %j", (wrt, options, message) => {
  const graph = new Graph();
  const [w, frozen] = ["w", "frozen", "idle"].map((name) => graph.param(name, [3]));
  const y = graph.add(
    graph.mul(graph.input("x", [3]), w),
    graph.mul(graph.stopGradient(frozen), graph.cast(graph.param("count", [], "i32"), "f32")),
  );
  graph.output("y", y);
  graph.output("loss", graph.sum(y));
  expect(() => new CompilePipeline("cpu").compileTraining(graph, wrt, options)).toThrow(
    expect.objectContaining({ code: "graph_invalid", message: expect.stringMatching(message) }),
  );
});
