import { describe, expect, it } from "vitest";
import { GraphBuilder } from "../../src/graph/builder.js";
import { ENGINES, PATH_ENGINES, REFERENCE_ENGINE, runGraph } from "../support/devices.js";
import { shareOf } from "../support/effort.js";
import { relativeError, seededRandom } from "../support/numbers.js";
import { FORMATS, randomWeight } from "../support/weights.js";

const DEPTH = 64;
const range = (length) => [...Array(length).keys()];

function mixture({ experts, active, renormalize, width }, scores, x, weights) {
  return range(x.length / DEPTH).flatMap((row) => {
    const odds = range(experts).map((expert) => Math.exp(scores[row * experts + expert]));
    const chosen = range(experts)
      .sort((a, b) => odds[b] - odds[a])
      .slice(0, active);
    const total = (renormalize ? chosen : range(experts)).reduce((sum, expert) => sum + odds[expert], 0);
    const product = (at) => range(DEPTH).reduce((sum, k) => sum + x[row * DEPTH + k] * weights[at * DEPTH + k], 0);
    return range(width).map((column) =>
      chosen.reduce((sum, expert) => sum + (odds[expert] / total) * product(expert * width + column), 0),
    );
  });
}

const ALL_ENGINES = [REFERENCE_ENGINE, ...ENGINES, ...PATH_ENGINES.filter(({ feature }) => feature !== "shader-f16")];

describe.each(ALL_ENGINES.map((engine, seed) => ({ ...engine, seed })))("routed experts on $name", (engine) => {
  it.each(
    shareOf(
      [
        { experts: 3, active: 2, renormalize: true, width: 13, rows: 150, format: FORMATS[3] },
        { experts: 130, active: 8, renormalize: false, width: 6, rows: 5, format: "bf16", regionBytes: 65536 },
      ],
      { ...engine, seed: engine.feature ? 0 : engine.seed >> 1 },
      2,
    ),
  )("equal the mixture of each row's best $active of $experts, with ties", async (shape) => {
    const { experts, active, renormalize, width, rows, format, regionBytes } = shape;
    const random = seededRandom(experts);
    const w = randomWeight(random, format, experts * width, DEPTH);
    const [x, scores] = [
      random.levels(rows, DEPTH),
      random.floats(rows * experts, 3).map((score) => Math.round(score) + 0.5),
    ];
    const graph = new GraphBuilder();
    const routes = graph.apply("route", [graph.input("scores", ["rows", experts])], { active, renormalize });
    const operands = [graph.input("x", ["rows", DEPTH]), graph.param("w", w.shape, format), routes];
    const results = graph.apply("routed_linear", operands, { active, experts, first: 0, held: experts });
    graph.output("y", graph.apply("mix_routes", [graph.reshape(results, ["rows", active, width]), routes]));
    const { y } = await runGraph(engine, graph, {
      inputs: { x, scores },
      params: { w },
      dims: { rows },
      binding: { dims: { rows: rows + 3 }, runtime: ["rows"] },
      target: regionBytes && { regionBytes },
    });
    expect(relativeError(y.data, mixture(shape, scores, x, w.values))).toBeLessThan(1e-5);
  });
});
