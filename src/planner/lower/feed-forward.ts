import type { ExpertsBlock, MlpBlock, Weight } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import type { ModelGraph } from "./parts.js";

export function lowerMlp(step: ModelGraph, { activation, gate, up, down }: MlpBlock, x: Tensor): Tensor {
  const activated = step.graph.apply(activation, [step.project(gate ?? up, x)]);
  return step.project(down, gate ? step.graph.mul(activated, step.project(up, x)) : activated);
}

export function lowerExperts(step: ModelGraph, block: ExpertsBlock, x: Tensor, areCached = false): Tensor {
  const { graph } = step;
  const { router, active, renormalize, activation, gate, up, down } = block;
  const [experts, hidden] = router.shape;
  const routes = graph.apply("route", [step.project({ weight: router }, x)], { active, renormalize });
  const routing = { active, experts, first: 0, held: experts };
  const project = (weight: Weight, rows: Tensor): Tensor =>
    areCached
      ? graph.apply("banked_linear", [rows, step.cachedExpert(weight), routes], routing)
      : graph.apply("routed_linear", [rows, step.weight(weight), routes], routing);
  const results = project(down, graph.mul(graph.apply(activation, [project(gate, x)]), project(up, x)));
  return graph.apply("mix_routes", [graph.reshape(results, ["rows", active, hidden]), routes]);
}
