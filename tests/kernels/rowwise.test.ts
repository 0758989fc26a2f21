import { describe, expect, it } from "vitest";
import { GraphBuilder } from "../../src/graph/builder.js";
import { ENGINES, profileOf, REFERENCE_ENGINE, runGraph, WEBGPU } from "../support/devices.js";
import { relativeError, seededRandom } from "../support/numbers.js";

describe.each(ENGINES.map((engine, seed) => ({ ...engine, seed })))("reductions on $name", (engine) => {
  it.each([1, 30, 900])("equal the reference on rows of up to %i", async (most) => {
    const random = seededRandom(engine.seed + most);
    const [bound, width] = [random.integer(1, 21), random.integer(Math.ceil(most / 2), most)];
    const rows = random.integer(1, bound);
    const graph = new GraphBuilder();
    const x = graph.input("x", ["rows", 3, width]);
    graph.output(
      "normed",
      graph.apply("layer_norm", [x, graph.param("scale", [width]), graph.param("shift", [width])], { epsilon: 1e-3 }),
    );
    graph.output("peak", graph.apply("reduce", [graph.apply("softmax", [x])], { kind: "max" }));
    const request = {
      inputs: { x: random.floats(rows * 3 * width, 4) },
      params: { scale: random.floats(width), shift: random.floats(width) },
      dims: { rows },
      binding: { dims: { rows: bound }, runtime: ["rows"] },
    };
    const [actual, expected] = [
      await runGraph(engine, graph, request),
      await runGraph(REFERENCE_ENGINE, graph, request),
    ];
    for (const name of ["normed", "peak"])
      expect(relativeError(actual[name].data, expected[name].data)).toBeLessThan(1e-5);
  });
});

it("webgpu folds a grid of more than 65,535 workgroups", async () => {
  const count = 64 * 65535 + 1000;
  const graph = new GraphBuilder();
  graph.output("y", graph.add(graph.input("x", [count], "i32"), 1));
  const { y } = await runGraph({ profile: profileOf(WEBGPU) }, graph, {
    inputs: { x: new Int32Array(count).map((_, index) => index) },
  });
  expect(y.data.findIndex((value, index) => value !== index + 1)).toBe(-1);
});
