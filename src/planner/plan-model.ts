import type { HirModule, Weight } from "../graph/blocks.js";
import { affineFormat } from "../graph/codec.js";
import { type Format, isPacked } from "../graph/format.js";
import { invariant } from "../host/errors.js";
import type { DeviceProfile } from "../host/profile.js";
import type { PlanData } from "../plan/schema.js";
import { CompilePipeline } from "./pipeline.js";
import { linkPrograms, type Program } from "./program.js";
import { targetOf } from "./target.js";

const DEFAULT_CONTEXT_TOKENS = 4096;

export function contextTokensOf(plan: PlanData, model: HirModule): number {
  return plan.limits.context_tokens ?? Math.min(model.contextTokens, DEFAULT_CONTEXT_TOKENS);
}

/** Projections, the embedding and the head are transformed, if the group divides their width. */
export function transformedFormat(
  transformation: PlanData["weight_transformation"],
  { shape, axes, format }: Weight,
): Format {
  if (transformation.mode === "preserve_checkpoint") return format;
  invariant(transformation.mode === "affine", `weight transformation ${transformation.mode} passed validation`);
  const applies =
    shape.length === 2 && axes[0] !== "positions" && !isPacked(format) && shape[1] % transformation.group_size === 0;
  return applies ? affineFormat(transformation.bits, transformation.group_size) : format;
}

export function pipelineFor({ compile }: PlanData, device: DeviceProfile): CompilePipeline {
  return new CompilePipeline(targetOf(device), {
    fusion: compile.fusion,
    assertFusionClean: compile.assert_fusion_clean,
    arenaAlignment: compile.arena_alignment,
  });
}

/** The Program of a language model: one template, specialized for prefill chunks and for decode. */
export function planModel(plan: PlanData, model: HirModule, device: DeviceProfile): Program {
  const { batch, prefill_chunk_tokens, kv_dtype } = plan.limits;
  invariant(kv_dtype !== "q8", "kv_dtype q8 passed validation");
  const contextTokens = contextTokensOf(plan, model);
  const chunk = Math.min(prefill_chunk_tokens, contextTokens);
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
  return linkPrograms([
    pipeline.specializeLir(template, { phase: "prefill", dims: { rows: chunk, outputs: batch }, runtime }),
    pipeline.specializeLir(template, { phase: "decode", dims: { rows: batch, outputs: batch }, runtime }),
  ]);
}
