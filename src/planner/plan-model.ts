import type { HirModule } from "../graph/blocks.js";
import { CHOICE_FIELDS } from "../graph/ops/sequence.js";
import type { DeviceProfile } from "../host/profile.js";
import type { PlanData } from "../plan/schema.js";
import type { LoweringOptions } from "./lower/step.js";
import { CompilePipeline, DEFAULT_CONTEXT_TOKENS } from "./pipeline.js";
import { linkPrograms, type Program } from "./program.js";
import type { Bounds } from "./retention.js";

/** Scoring needs the logits of every row of a chunk, which is cut to keep them within this. */
const SCORING_LOGIT_BYTES = 64 * 2 ** 20;

export function contextTokensOf(plan: PlanData, model: HirModule): number {
  return plan.limits.context_tokens ?? Math.min(model.contextTokens, DEFAULT_CONTEXT_TOKENS);
}

export function pipelineFor({ compile }: PlanData, device: DeviceProfile): CompilePipeline {
  return new CompilePipeline(device, {
    fusion: compile.fusion,
    assertFusionClean: compile.assert_fusion_clean,
    arenaAlignment: compile.arena_alignment,
    kernelDispatch: compile.kernel_dispatch,
  });
}

export function boundsOf(plan: PlanData, model: HirModule): Bounds {
  const contextTokens = contextTokensOf(plan, model);
  const scoredRows = model.scoring ? Math.ceil(SCORING_LOGIT_BYTES / (4 * model.vocabularySize)) : contextTokens;
  return { contextTokens, maxRows: Math.min(plan.limits.prefill_chunk_tokens, contextTokens, scoredRows) };
}

/** Gives each decode step that may be in flight a readback buffer, since one that is mapped cannot be copied to. */
function withLanes(program: Program, count: number, batch: number): Program {
  if (count === 1) return program;
  const bytes = 4 * CHOICE_FIELDS.length * batch;
  const lanes = Array.from({ length: count }, (_, lane) => ({ region: `readback.lane${lane}`, offset: 0, bytes }));
  return {
    ...program,
    regions: [...program.regions, ...lanes.map(({ region: id }) => ({ id, kind: "readback" as const, bytes }))],
    variants: program.variants.map((variant) => (variant.phase === "decode" ? { ...variant, lanes } : variant)),
  };
}

export function loweringOf(plan: PlanData, model: HirModule): LoweringOptions {
  const { limits, inspect, weight_transformation } = plan;
  return {
    ...boundsOf(plan, model),
    sequences: limits.batch,
    kvFormat: limits.kv_dtype,
    inspect,
    weightFormat: weight_transformation,
  };
}

/** The Program of a language model: one template, specialized for prefill chunks and for decode. */
export function planModel(plan: PlanData, model: HirModule, device: DeviceProfile): Program {
  const lowering = loweringOf(plan, model);
  const { sequences: batch, maxRows: chunk } = lowering;
  const pipeline = pipelineFor(plan, device);
  const template = pipeline.compileHir(model, lowering);
  const runtime = ["rows", "outputs"];
  if (model.scoring)
    return pipeline.specializeLir(template, { phase: "prefill", dims: { rows: chunk, outputs: chunk }, runtime });
  const program = linkPrograms([
    pipeline.specializeLir(template, { phase: "prefill", dims: { rows: chunk, outputs: batch }, runtime }),
    pipeline.specializeLir(template, { phase: "decode", dims: { rows: batch, outputs: batch }, runtime }),
  ]);
  const { needsReadback, geometries } = pipeline.target;
  // A step in flight reads back its token alone, and no activations.
  return needsReadback && !plan.inspect?.length ? withLanes(program, geometries.steps_in_flight ?? 1, batch) : program;
}
