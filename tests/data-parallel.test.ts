import { expect, it } from "vitest";
import { Graph, loadGraph } from "../src/node/index.js";
import { CPU, REFERENCE, WEBGPU } from "./support/devices.js";
import { THOROUGH } from "./support/effort.js";
import { familyPath } from "./support/families.js";
import { planOf } from "./support/models.js";
import { relativeError } from "./support/numbers.js";

const waves = (shape, rate) => ({
  shape,
  data: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, at) => Math.sin(rate * (at + 1))),
});
const optimizer = { kind: "sgd", learningRate: 0.1, momentum: 0.9, clipNorm: 0.5 };

/** The loss, the gradients, and the loss after two steps. */
async function train(model, keys, inputs, params) {
  const session = await loadGraph(planOf(keys), { model, params, training: { optimizer } });
  try {
    const { loss, gradients } = await session.gradients(inputs);
    for (const _ of [1, 2]) await session.trainStep(inputs);
    // One for each rank, so that all are seen to have taken the same steps.
    const later = await Promise.all([1, 2, 3].map(async () => (await session.run(inputs)).loss.data));
    return [[loss], ...Object.values(gradients).map(({ data }) => data), ...later];
  } finally {
    await session.dispose();
  }
}

async function expectAsOne(model, device, data, inputs, params) {
  const [expected, actual] = [
    await train(model, { device }, inputs, params),
    await train(model, { device, topology: { data } }, inputs, params),
  ];
  expect(Math.max(...expected.map((values, at) => relativeError(actual[at], values)))).toBeLessThan(1e-4);
}

function graphOf(lossOf, shape = ["batch", 3]) {
  const graph = new Graph();
  graph.output(
    "loss",
    lossOf(graph, graph.add(graph.matmul(graph.input("x", shape), graph.param("w", [3, 2])), graph.param("b", [2]))),
  );
  return graph;
}
const PARAMS = { w: waves([3, 2], 2), b: waves([2], 3) };

const ALL = { axis: "all" };
const total = (g, x) => g.sum(x, ALL);

const LOSSES = {
  "a mean": (g, y) => g.mean(g.mul(y, y), ALL),
  "a sum, with a term of params alone": (g, y) => g.add(total(g, g.tanh(y)), total(g, g.exp(g.param("c", [2])))),
  "a maximum": (g, y) => g.max(y, ALL),
  "statistics of the batch": (g, y) => total(g, g.exp(g.div(y, g.add(g.mean(g.mul(y, y), { axis: 0 }), 1)))),
  "a product over the batch": (g, y) => total(g, g.tanh(g.matmul(g.transpose(y), y))),
};

it.each(Object.keys(LOSSES))(
  "data ranks get one device's gradients for %s, from uneven and empty shares",
  async (name) => {
    const graph = graphOf(LOSSES[name]);
    const params = { ...PARAMS, ...(name.includes("params") && { c: waves([2], 1) }) };
    for (const device of THOROUGH ? [REFERENCE, CPU, WEBGPU] : [REFERENCE])
      for (const batch of [5, 2]) await expectAsOne(graph, device, 3, { x: waves([batch, 3], 1.3) }, params);
  },
);

it.each(THOROUGH ? ["llama", "gpt2", "qwen3_moe"] : ["llama"])(
  "and for %s, where ranks have unequal counts of targets",
  (family) => {
    const ids = (of) => ({ shape: [3, 4], data: Int32Array.from({ length: 12 }, (_, at) => of(at)) });
    const inputs = { tokens: ids((at) => (5 * at) % 60), targets: ids((at) => (at < 5 ? -1 : at)) };
    return expectAsOne(familyPath(family), THOROUGH && family !== "gpt2" ? CPU : REFERENCE, 2, inputs);
  },
);

it.each([
  [{ data: 2 }, graphOf(LOSSES["a mean"], [4, 3]), /no input's first dim is the batch/],
  [{ data: 2 }, graphOf((g, y) => total(g, g.matmul(y, g.transpose(y)))), /does not keep the rows of "batch" apart/],
  [{ data: 2 }, graphOf((g, y) => total(g, g.slice(y, 0, 0, 1))), /slice does not keep/],
  [
    { data: 2 },
    graphOf((g, y) => total(g, g.mul(y, g.reshape(g.transpose(y), ["batch", 2])))),
    /reshape does not keep/,
  ],
  [{ tensor: 2 }, graphOf(LOSSES["a mean"]), /split by data alone/],
])("refuses %j for a graph that it would get wrong: %#", (topology, model, message) =>
  expect(loadGraph(planOf({ topology }), { model, training: {} })).rejects.toMatchObject({
    diagnostics: [{ code: "split_invalid", message: expect.stringMatching(message) }],
  }),
);
