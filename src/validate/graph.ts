import { quote, suggest } from "../host/text.js";
import { dotted, type Finding, fault, type Path, warning } from "../plan/diagnostic.js";
import { valueAt } from "../plan/issues.js";
import { type PlanData, planSchema } from "../plan/schema.js";
import { type GraphJob, symbolsIn } from "../planner/plan-graph.js";

/** The settings that only generation reads. */
const FOR_GENERATION: readonly Path[] = [
  ["generation"],
  ...["context_tokens", "prefill_chunk_tokens", "kv_dtype", "batch", "kv_pool_tokens"].map((key) => ["limits", key]),
];

/** The settings that need a model's blocks, or a prompt to measure with. */
const FOR_BLOCKS: readonly Path[] = [
  ["inspect"],
  ["residency"],
  ["expert_cache"],
  ["drafting"],
  ["prepared_checkpoint_cache"],
];

function stated(plan: PlanData, paths: readonly Path[]): Path[] {
  const defaults = planSchema.parse({ schema_version: plan.schema_version, device: plan.device });
  return paths.filter((path) => JSON.stringify(valueAt(plan, path)) !== JSON.stringify(valueAt(defaults, path)));
}

export function unknownDims({ limits }: PlanData, symbols: readonly string[]): Finding[] {
  return Object.keys(limits.dims ?? {})
    .filter((name) => !symbols.includes(name))
    .map((name) => ({
      ...fault(
        "unknown_dim",
        ["limits", "dims", name],
        `the model has no dim ${quote(name)}`,
        symbols.length > 0 ? suggest(name, symbols) : "remove it",
      ),
      atKey: true,
    }));
}

/** The part of stage 3 that holds on any device, for a tensor graph. */
export function checkGraph(plan: PlanData, { graph, training, fixed = [] }: GraphJob): Finding[] {
  const refused = [
    ...stated(plan, FOR_BLOCKS),
    ...(plan.device_policy?.strategy === "benchmark" ? [["device_policy", "strategy"]] : []),
    ...(training ? stated(plan, [["weight_transformation"]]) : []),
  ];
  const job = training ? "training" : "a tensor graph";
  return [
    ...unknownDims(plan, [...symbolsIn(graph), ...fixed]),
    ...refused.map((path) => fault("unsupported", path, `${dotted(path)} cannot be honoured for ${job}`, "remove it")),
    ...(training ? [] : stated(plan, FOR_GENERATION)).map((path) =>
      warning("no_effect", path, `${dotted(path)} has no effect on ${job}`),
    ),
  ];
}
