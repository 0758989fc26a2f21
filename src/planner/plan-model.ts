import type { HirModule, Weight } from "../graph/blocks.js";
import { affineFormat, type Format, isPacked, MX_FP4, type PackedFormat } from "../graph/format.js";
import { CHOICE_FIELDS } from "../graph/ops/sequence.js";
import type { DeviceProfile } from "../host/profile.js";
import type { PlanData } from "../plan/schema.js";
import { CompilePipeline } from "./pipeline.js";
import { linkPrograms, type Program } from "./program.js";
import type { Bounds } from "./retention.js";
import { targetOf } from "./target.js";

const DEFAULT_CONTEXT_TOKENS = 4096;
/** Scoring needs the logits of every row of a chunk, which is cut to keep them within this. */
const SCORING_LOGIT_BYTES = 64 * 2 ** 20;

export function contextTokensOf(plan: PlanData, model: HirModule): number {
  return plan.limits.context_tokens ?? Math.min(model.contextTokens, DEFAULT_CONTEXT_TOKENS);
}

/** Projections, experts, the embedding and the head. The other matrices are routers, position tables and taps. */
export function isTransformable({ axes }: Weight): boolean {
  return (
    axes.length === 3 || (axes.length === 2 && axes[0] !== "positions" && axes[0] !== "experts" && axes[1] !== "taps")
  );
}

export function packingOf(transformation: PlanData["weight_transformation"]): PackedFormat | undefined {
  if (transformation.mode === "affine") return affineFormat(transformation.bits, transformation.group_size);
  return transformation.mode === "mx_fp4" ? MX_FP4 : undefined;
}

/** A float matrix is transformed if the group divides its width. */
export function transformedFormat(transformation: PlanData["weight_transformation"], weight: Weight): Format {
  const { shape, format } = weight;
  const packing = packingOf(transformation);
  const applies =
    packing && isTransformable(weight) && !isPacked(format) && shape[shape.length - 1] % packing.groupSize === 0;
  return applies ? packing : format;
}

export function pipelineFor({ compile }: PlanData, device: DeviceProfile): CompilePipeline {
  return new CompilePipeline(targetOf(device), {
    fusion: compile.fusion,
    assertFusionClean: compile.assert_fusion_clean,
    arenaAlignment: compile.arena_alignment,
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

/** The Program of a language model: one template, specialized for prefill chunks and for decode. */
export function planModel(plan: PlanData, model: HirModule, device: DeviceProfile): Program {
  const { batch, kv_dtype } = plan.limits;
  const { contextTokens, maxRows: chunk } = boundsOf(plan, model);
  const pipeline = pipelineFor(plan, device);
  const template = pipeline.compileHir(model, {
    contextTokens,
    sequences: batch,
    maxRows: chunk,
    kvFormat: kv_dtype,
    inspect: plan.inspect,
    weightFormat: (weight) => transformedFormat(plan.weight_transformation, weight),
  });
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
