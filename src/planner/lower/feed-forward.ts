import type { ExpertsBlock, MlpBlock, Weight } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import { ROUTE_FIELDS } from "../../graph/ops/experts.js";
import type { ModelGraph } from "./parts.js";
import type { StepGraph } from "./step.js";

export function lowerMlp(step: ModelGraph, { activation, gate, up, down }: MlpBlock, x: Tensor): Tensor {
  const activated = step.activate(activation, step.project(gate ?? up, x));
  return step.project(down, gate ? step.graph.mul(activated, step.project(up, x)) : activated);
}

/** One rank scores for all, since devices that round differently could choose different experts. */
function scoresOf(step: StepGraph, { router, peers }: ExpertsBlock, x: Tensor): Tensor {
  const scores = (): Tensor => step.finite(step.project({ weight: router }, x));
  if (!peers) return scores();
  const attrs = { from: [peers[0]], shape: [x.shape[0], router.shape[0]] };
  return step.shard?.rank === peers[0]
    ? step.graph.apply("exchange", [scores()], { ...attrs, to: peers })
    : step.graph.apply("exchange", [x], { ...attrs, to: [] });
}

export function lowerExperts(step: StepGraph, block: ExpertsBlock, x: Tensor): Tensor {
  const { graph } = step;
  const { router, active, renormalize, activation, gate, up, down, firstExpert: first = 0 } = block;
  const [[experts, hidden], [held]] = [router.shape, down.shape];
  const routes = graph.apply("route", [scoresOf(step, block, x)], { active, renormalize });
  const routing = { active, experts, first, held };
  const project = (weight: Weight, rows: Tensor): Tensor =>
    step.options.cachesExperts
      ? graph.apply("banked_linear", [rows, step.cachedExpert(weight), routes], routing)
      : graph.apply("routed_linear", [rows, step.weight(weight), routes], routing);
  const results = project(down, graph.mul(step.activate(activation, project(gate, x)), project(up, x)));
  const own =
    held < experts
      ? step.masked(results, graph.slice(routes, 1, ROUTE_FIELDS.indexOf("choice"), 1), first, held)
      : results;
  return graph.apply("mix_routes", [graph.reshape(own, ["rows", active, hidden]), routes]);
}
