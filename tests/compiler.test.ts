import { describe, expect, it } from "vitest";
import { GraphBuilder } from "../src/graph/builder.js";
import { addDims, bindDim, multiplyDims } from "../src/graph/dim.js";
import { BACKEND_ENGINES, compileGraph, REFERENCE_ENGINE, runGraph } from "./support/devices.js";

function graphOf(build) {
  const graph = new GraphBuilder();
  graph.output("y", build(graph));
  return graph;
}

it("keeps symbolic dims in one spelling", () => {
  const dim = multiplyDims(addDims("b", 2), multiplyDims("a", 3));
  expect(dim).toBe(addDims(multiplyDims(6, "a"), multiplyDims("b", "3*a")));
  expect(bindDim(dim, { a: 5, b: 7 })).toBe(135);
});

it.each([
  [
    "node 2, add of f32[n, 3] and f32[4]: sizes 3 and 4 do not broadcast",
    (g) => g.add(g.input("a", ["n", 3]), g.input("b", [4])),
  ],
  ["all f32 or all i32", (g) => g.add(g.input("a", [1]), g.input("b", [1], "i32"))],
  ["is not a dim", (g) => g.input("a", [-1])],
  ["used twice", (g) => g.add(g.input("a", [1]), g.param("a", [1]))],
  ["not a tensor of this graph", (g) => g.add(g.input("a", [1]), new GraphBuilder().input("b", [1]))],
])("refuses to build: %s", (says, build) => expect(() => graphOf(build)).toThrow(says));

it.each([
  ['the dim "n" has no value', {}, (g, x) => g.add(x, 1)],
  [
    "3 from 2 is not within axis 0",
    { dims: { n: 4 } },
    (g, x) => g.apply("slice", [x], { axis: 0, start: 2, length: 3 }),
  ],
  ["holds 6 elements, not 8", { dims: { n: 4 } }, (g, x) => g.reshape(x, [6])],
  [
    "a run-time dim may only count independent rows",
    { dims: { n: 4 }, runtime: ["n"] },
    (g, x) => g.apply("transpose", [x], { order: [1, 0] }),
  ],
  ["a run-time dim may only count independent rows", { dims: { n: 4 }, runtime: ["n"] }, (g, x) => g.concat([x, x], 0)],
])("refuses to specialize: %s", (says, binding, build) => {
  expect(() =>
    compileGraph(
      REFERENCE_ENGINE,
      graphOf((g) => build(g, g.input("x", ["n", 2]))),
      { binding },
    ),
  ).toThrow(says);
});

describe.each(BACKEND_ENGINES)("on $name", (engine) => {
  const x = Float32Array.of(1, 2, 3, 4, 5, 6);

  it("a small input's values decide a shape", async () => {
    const graph = graphOf((g) => {
      g.leaf({ kind: "input", name: "size", decides: ["h", "w"] }, [2], "i32");
      return g.apply("reduce", [g.reshape(g.input("x", [6]), ["h", "w"])], { kind: "sum" });
    });
    const { y } = await runGraph(engine, graph, {
      inputs: { x, size: Int32Array.of(3, 2) },
      binding: { values: { size: [3, 2] } },
    });
    expect([y.shape, [...y.data]]).toEqual([
      [3, 1],
      [3, 7, 11],
    ]);
  });

  it("an output may be an input, a param, a constant, or a value that is also fused on", async () => {
    const graph = new GraphBuilder();
    const input = graph.input("x", [6]);
    const doubled = graph.mul(input, 2);
    const outputs = {
      input,
      param: graph.reshape(graph.param("w", [6]), [2, 3]),
      constant: graph.operands(7)[0],
      doubled,
      next: graph.add(doubled, 1),
    };
    for (const [name, value] of Object.entries(outputs)) graph.output(name, value);
    const results = await runGraph(engine, graph, { inputs: { x }, params: { w: x } });
    expect(Object.values(results).map(({ data }) => data.at(-1))).toEqual([6, 6, 7, 12, 13]);
  });

  it("no rows is a run like any other, and too many are refused", async () => {
    const graph = graphOf((g) => g.add(g.input("x", ["n", 2]), 1));
    const binding = { dims: { n: 2 }, runtime: ["n"] };
    expect(
      (await runGraph(engine, graph, { inputs: { x: new Float32Array() }, dims: { n: 0 }, binding })).y.shape,
    ).toEqual([0, 2]);
    await expect(runGraph(engine, graph, { inputs: { x }, dims: { n: 3 }, binding })).rejects.toThrow(
      "must be from 0 to 2",
    );
    await expect(runGraph(engine, graph, { inputs: { x }, dims: { n: 2 }, binding })).rejects.toThrow(
      "a Float32Array of 4 values",
    );
  });

  it("takes an input in shared memory", async () => {
    const shared = new Float32Array(new SharedArrayBuffer(24));
    shared.set(x);
    expect(
      (
        await runGraph(
          engine,
          graphOf((g) => g.add(g.input("x", [6]), 0)),
          { inputs: { x: shared } },
        )
      ).y.data,
    ).toEqual(x);
  });
});
