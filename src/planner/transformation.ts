import picomatch from "picomatch/posix.js";
import { type Component, componentsOf, type HirModule } from "../graph/blocks/model.js";
import { type Weight, weightsOf } from "../graph/blocks/parts.js";
import { affineFormat, type Format, isPacked, MX_FP4, type PackedFormat } from "../graph/format.js";
import type { PlanData } from "../plan/schema.js";

export type Transformation = PlanData["weight_transformation"];

/**
 * Projections, experts, the embedding and the head. The other matrices are routers, taps, adapters, what follows
 * pooling, and tables of positions or token types.
 */
function isTransformable({ axes }: Weight): boolean {
  const isSmall = ["positions", "token_types", "experts", "features"].includes(axes[0]) || axes[1] === "taps";
  return (axes.length === 3 && axes[0] !== "adapters") || (axes.length === 2 && !isSmall);
}

/** A vision tower keeps the checkpoint's format, as in llama.cpp and MLX. It is small, and is limited by arithmetic and not by reading. */
export const isTransformed = ({ output }: Component): boolean => output !== "embeddings";

type Override = NonNullable<Extract<Transformation, { mode: "affine" }>["overrides"]>[number];

export function overridesOf(transformation: Transformation | undefined): readonly Override[] {
  return (transformation?.mode !== "preserve_checkpoint" && transformation?.overrides) || [];
}

const matchers = new WeakMap<Override, (name: string) => boolean>();

/** A part of a fused tensor, such as `qkv_proj.weight[64]`, also goes by that tensor's name. */
export function matches(override: Override, name: string): boolean {
  const isMatch = matchers.get(override) ?? picomatch(override.match, { bash: true, dot: true, noext: true });
  matchers.set(override, isMatch);
  return isMatch(name) || isMatch(name.replace(/\[\d+\]$/, ""));
}

/** How a transformation packs the matrix of this name, or with none, a matrix that no override matches. */
export function packingOf(transformation: Transformation | undefined, name?: string): PackedFormat | undefined {
  const own = name === undefined ? undefined : overridesOf(transformation).findLast((rule) => matches(rule, name));
  if (own)
    return own.bits === 16
      ? undefined
      : affineFormat(own.bits, own.group_size ?? (packingOf(transformation) as PackedFormat).groupSize);
  if (transformation?.mode === "affine") return affineFormat(transformation.bits, transformation.group_size);
  return transformation?.mode === "mx_fp4" ? MX_FP4 : undefined;
}

/** A float matrix is transformed if the group divides its width, and so is each rank's part of it. */
export function transformedFormat(transformation: Transformation | undefined, weight: Weight): Format {
  const { format, cut: { shape } = weight } = weight;
  const packing = packingOf(transformation, weight.cut?.of ?? weight.name);
  const applies =
    packing && isTransformable(weight) && !isPacked(format) && shape[shape.length - 1] % packing.groupSize === 0;
  return applies ? packing : format;
}

/** Whether any weight of the model is packed on the device: by the plan, or as the checkpoint has it. */
export function hasPackedWeights(transformation: Transformation, { blocks }: HirModule): boolean {
  return blocks.flatMap(weightsOf).some((weight) => isPacked(transformedFormat(transformation, weight)));
}

/** The matrices that a transformation can change, each once. A drafter's are among them. */
export function matricesOf(model: HirModule): Weight[] {
  const all = weightsOf([componentsOf(model).filter(isTransformed), model.drafter?.blocks ?? []]).filter(
    isTransformable,
  );
  return [...new Map(all.map((weight) => [weight.name, weight])).values()];
}
