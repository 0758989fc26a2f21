import fc from "fast-check";
import { expect, it } from "vitest";
import { Indexing } from "../../src/graph/indexing.js";
import { Interpreter } from "../../src/graph/interpreter.js";
import { ScalarBuilder } from "../../src/graph/scalar.js";
import { stepsOf } from "../../src/planner/program.js";
import { BACKEND_ENGINES, compileGraph, ENGINES, REFERENCE_ENGINE, runGraph } from "../support/devices.js";
import { runs } from "../support/effort.js";
import { concrete, randomGraph } from "../support/random-graph.js";

function expectClose(actual, expected) {
  for (const [name, { shape, data }] of Object.entries(expected)) {
    expect(actual[name].shape).toEqual(shape);
    const scale = Math.max(1, ...data.map(Math.abs));
    expect(Math.max(...data.map((value, index) => Math.abs(value - actual[name].data[index])))).toBeLessThan(
      1e-4 * scale,
    );
  }
}

async function expectFusionKeepsValues(engine, seed, size, target) {
  const { graph, inputs, params, dims } = randomGraph(seed, size);
  const unfused = await runGraph(REFERENCE_ENGINE, graph, {
    inputs,
    params,
    binding: { dims },
    options: { fusion: false },
  });
  const fused = await runGraph(engine, graph, {
    inputs,
    params,
    dims,
    binding: { dims: { rows: 7 }, runtime: ["rows"] },
    target,
  });
  expectClose(fused, unfused);
}

it("fusion keeps the values of random graphs", () =>
  fc.assert(
    fc.asyncProperty(fc.nat(), fc.integer({ min: 1, max: 30 }), fc.constantFrom(4, 5, 8), (seed, size, maxBindings) =>
      expectFusionKeepsValues(REFERENCE_ENGINE, seed, size, { maxBindings }),
    ),
    { seed: 1, numRuns: runs(100, 500) },
  ));

it.each(ENGINES.map((engine, seed) => ({ ...engine, seed })))(
  "fused random graphs on $name equal the unfused reference",
  (engine) =>
    fc.assert(
      fc.asyncProperty(fc.nat(), (seed) => expectFusionKeepsValues(engine, seed, 14)),
      { seed: engine.seed, numRuns: runs(2, 4), endOnFailure: true },
    ),
);

it.each(BACKEND_ENGINES)(
  "on $name, random graphs are the same unfused, expanded, concrete, and with all in the arena",
  async (engine) => {
    const rounds = engine.name.includes("webgpu") ? runs(1, 8) : runs(8, 60);
    for (let seed = 100; seed < 100 + rounds; seed++) {
      const { graph, inputs, params, dims } = randomGraph(seed, 12);
      const run = (source, changes) => runGraph(engine, source, { inputs, params, binding: { dims }, ...changes });
      const expected = await run(graph);
      expectClose(await run(graph, { options: { fusion: false } }), expected);
      expectClose(await run(graph, { options: { kernelDispatch: "force_common" } }), expected);
      expectClose(await run(concrete(graph, dims), { binding: {} }), expected);
      expect(await run(graph, { inArena: { inputs: true, params: true, constants: true } })).toEqual(expected);
    }
  },
);

it("fusion more than halves the dispatches of those graphs", () => {
  const dispatches = (fusion) =>
    Array.from({ length: 50 }, (_, seed) => randomGraph(seed, 20)).flatMap(({ graph, dims }) =>
      stepsOf(compileGraph(REFERENCE_ENGINE, graph, { binding: { dims }, options: { fusion } }).variants[0]),
    ).length;
  expect(dispatches(true)).toBeLessThan(dispatches(false) / 2);
});

it("simplified index arithmetic equals the arithmetic as written", () => {
  const step = fc.tuple(
    fc.constantFrom("quotient", "remainder", "affine"),
    fc.integer({ min: 1, max: 12 }),
    fc.nat(7),
    fc.nat(12),
  );
  fc.assert(
    fc.property(
      fc.integer({ min: 1, max: 6 }),
      fc.integer({ min: 1, max: 12 }),
      fc.array(step, { maxLength: 6 }),
      (rows, columns, steps) => {
        const scalars = new ScalarBuilder();
        const indexing = new Indexing(scalars);
        const [row, column] = [indexing.variable("row", rows), indexing.variable("column", columns)];
        const built = steps.reduce(
          (value, [kind, a, b, c]) =>
            kind === "affine"
              ? indexing.sum(
                  [
                    [value, a],
                    [row, c],
                  ],
                  b,
                )
              : indexing[kind](value, a),
          column,
        );
        const { code, idOf } = scalars.finish([built]);
        const item = new Interpreter(code, []);
        const evaluate = item.evaluator([idOf(built)]);
        for (item.row = 0; item.row < rows; item.row++) {
          for (item.column = 0; item.column < columns; item.column++) {
            evaluate();
            const plain = (value, [kind, a, b, c]) =>
              ({ affine: value * a + item.row * c + b, quotient: Math.floor(value / a), remainder: value % a })[kind];
            if (item.values[idOf(built)] !== steps.reduce(plain, item.column)) return false;
          }
        }
        return true;
      },
    ),
    { seed: 2, numRuns: 3000 },
  );
});
