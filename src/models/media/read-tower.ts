import { PlanrunError } from "../../host/errors.js";
import type { ModelFiles } from "../../host/host.js";
import { isRecord, quote } from "../../host/text.js";
import { type GgufCheckpoint, readGgufCheckpoint } from "../checkpoints/gguf/files.js";
import { section } from "../checkpoints/gguf/header.js";
import { refuseUntakenProjector, refuseUntakenSafetensors } from "../checkpoints/untaken.js";
import { ggufCatalogOf, type WeightCatalog } from "../checkpoints/weights.js";
import { type Json, parseWith, readJson } from "../json.js";
import type { ModelSource } from "../model.js";
import { PROCESSOR_FILES } from "./processor-files.js";
import { TOWERS } from "./towers/index.js";
import { clipSchema, type Tower, type TowerConfigs, type TowerFamily } from "./towers/tower.js";

/** Finds a model's vision tower: among its own safetensors, or in an mmproj file. It reads headers, and no weight. */

/** What a language model keeps of its files, should a plan want its tower. */
export interface TowerSite {
  /** The text model's `model_type`, config and width. */
  readonly textType: string;
  readonly text: Json;
  readonly textWidth: number;
  /** For safetensors: config.json, and a fresh catalog of the tensors. */
  readonly own?: { readonly whole: Json; catalog(): WeightCatalog };
}

export interface FoundTower extends Pick<ModelSource, "params"> {
  readonly tower: Tower;
}

export function towerFamilyOf({ own, textType }: TowerSite): TowerFamily | undefined {
  if (!own) return TOWERS.find(({ textTypes }) => textTypes.includes(textType));
  return isRecord(own.whole.vision_config)
    ? TOWERS.find(({ modelTypes }) => modelTypes.includes(own.whole.model_type as string))
    : undefined;
}

/** Newer checkpoints have the image processor's settings within the processor's. */
async function imageSettings(files: ModelFiles): Promise<Json> {
  const [whole, alone] = await Promise.all(PROCESSOR_FILES.map((name) => readJson(files, name)));
  const settings = whole?.image_processor ?? alone;
  if (isRecord(settings)) return settings;
  throw new PlanrunError(
    "model_not_found",
    `${files.label} has no ${PROCESSOR_FILES.join(" or ")} with the settings for images`,
    {
      hint: "if it is locked, run planrun pull again",
    },
  );
}

export async function ownTower(
  family: TowerFamily,
  files: ModelFiles,
  { own, text, textWidth }: Required<TowerSite>,
): Promise<FoundTower> {
  const [{ whole }, weights] = [own, own.catalog()];
  const configs = { whole, vision: whole.vision_config as Json, text, images: await imageSettings(files) };
  const tower = family.build(configs, weights, textWidth);
  refuseUntakenSafetensors(weights, files.label);
  return { tower, params: weights.params };
}

export const projectorsAmong = (names: readonly string[]): string[] =>
  names.filter((name) => /mmproj.*\.gguf$/i.test(name));

export async function readProjector(files: ModelFiles): Promise<{ source: ModelSource; checkpoint: GgufCheckpoint }> {
  const names = files.chosenFile === undefined ? projectorsAmong(await files.list()) : [files.chosenFile];
  if (names.length !== 1)
    throw new PlanrunError(
      "model_not_found",
      `${files.label} has ${names.length > 0 ? `several mmproj files: ${names.join(", ")}` : "no mmproj file"}`,
    );
  const checkpoint = await readGgufCheckpoint(files, names[0]);
  return {
    checkpoint,
    source: { files, params: new Map(), weightFiles: checkpoint.weightFiles, chosenFile: names[0], otherFiles: [] },
  };
}

export function projectorTower(
  family: TowerFamily,
  checkpoint: GgufCheckpoint,
  { text, textWidth }: TowerSite,
): FoundTower {
  const [{ metadata }, [{ name }]] = [checkpoint, checkpoint.weightFiles];
  const type = metadata.get("clip.vision.projector_type") ?? metadata.get("clip.projector_type");
  if (type !== family.projectorType)
    throw new PlanrunError(
      "model_unsupported",
      `${name} ${typeof type === "string" ? `is a projector of the type ${quote(type)}` : "is no projector"}, ` +
        `and this model needs ${quote(family.projectorType)}`,
    );
  const clip = parseWith(clipSchema, section(metadata, "clip.vision."), `${name}, clip.vision`);
  const own = family.fromGguf(clip, text);
  const configs: TowerConfigs = {
    whole: own.whole ?? {},
    text: own.text ?? text,
    vision: {
      hidden_size: clip.embedding_length,
      intermediate_size: clip.feed_forward_length,
      num_hidden_layers: clip.block_count,
      num_attention_heads: clip["attention.head_count"],
      layer_norm_eps: clip["attention.layer_norm_epsilon"],
      ...{ image_size: clip.image_size, patch_size: clip.patch_size, ...own.vision },
    },
    images: { image_mean: clip.image_mean, image_std: clip.image_std, ...own.images },
  };
  const weights = ggufCatalogOf(checkpoint);
  const tower = family.build(configs, weights, textWidth);
  refuseUntakenProjector(weights, name);
  return { tower, params: weights.params };
}
