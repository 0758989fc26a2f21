import type { HirModule } from "../graph/blocks.js";
import { CHOICE_FIELDS } from "../graph/ops/sequence.js";
import { type DeviceProfile, hasOwnMemory, usableBytes } from "../host/profile.js";
import type { PlanData } from "../plan/schema.js";
import type { LoweringOptions } from "./lower/step.js";
import { CompilePipeline, DEFAULT_CONTEXT_TOKENS } from "./pipeline.js";
import { linkPrograms, type Program } from "./program.js";
import { planResidency, type Room } from "./residency/index.js";
import type { Bounds } from "./retention.js";
import type { LirTemplate } from "./template.js";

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
    cachesExperts: plan.expert_cache !== undefined,
  };
}

/** The most of a machine's memory that a derived size takes. */
const HOST_SHARE = 3 / 4;

function roomOf({ limits }: PlanData, device: DeviceProfile, hostMemory: number): Room {
  const unlimited = Number.POSITIVE_INFINITY;
  return {
    device: Math.min(limits.device_memory_bytes ?? unlimited, usableBytes(device) ?? unlimited),
    host: Math.min(limits.host_memory_bytes ?? unlimited, HOST_SHARE * hostMemory),
    shared: hasOwnMemory(device) ? unlimited : HOST_SHARE * hostMemory,
  };
}

/** The Program of a language model: one template, specialized for prefill chunks and for decode. */
export function planModel(
  plan: PlanData,
  model: HirModule,
  device: DeviceProfile,
  hostMemory = Number.POSITIVE_INFINITY,
): Program {
  const lowering = loweringOf(plan, model);
  const { sequences: batch, maxRows: chunk, contextTokens } = lowering;
  const pipeline = pipelineFor(plan, device);
  const shapes = model.scoring
    ? [["prefill", chunk, chunk] as const]
    : ([
        ["prefill", chunk, batch],
        ["decode", batch, batch],
      ] as const);
  const specialize = (template: LirTemplate): Program =>
    linkPrograms(
      shapes.map(([phase, rows, outputs]) =>
        pipeline.specializeLir(template, { phase, dims: { rows, outputs }, runtime: ["rows", "outputs"] }),
      ),
    );
  const request = {
    residency: plan.residency,
    path: ["residency"],
    expertCache: plan.expert_cache,
    room: roomOf(plan, device, hostMemory),
    chunks: model.scoring ? 1 : Math.ceil(contextTokens / chunk),
  };
  const program = planResidency(pipeline.compileHir(model, lowering), model, request, pipeline.target, specialize);
  const { needsReadback, geometries } = pipeline.target;
  // A step in flight is one submission, and reads back its token alone.
  const canOverlap =
    needsReadback && !model.scoring && !plan.inspect?.length && program.variants[0].segments.length === 1;
  return canOverlap ? withLanes(program, geometries.steps_in_flight ?? 1, batch) : program;
}
