import { z } from "zod/v3";
import { PlanrunError } from "../host/errors.js";
import type { ModelFiles } from "../host/host.js";
import { quote } from "../host/text.js";
import { parseWith, readJson } from "./json.js";
import { readSafetensorsHeader, type StoredTensor } from "./safetensors.js";

export interface WeightFile {
  readonly name: string;
  readonly size: number;
  readonly headerBytes: number;
}

export interface Checkpoint {
  readonly tensors: ReadonlyMap<string, StoredTensor>;
  /** The files that hold them. */
  readonly weightFiles: readonly WeightFile[];
  /** The file that lists them, if they are shards. */
  readonly indexName?: string;
}

const INDEX_SUFFIX = ".safetensors.index.json";
const indexSchema = z.object({ weight_map: z.record(z.string()) });

async function readShards(files: ModelFiles, indexName: string): Promise<Checkpoint | undefined> {
  const index = await readJson(files, indexName);
  if (!index) return undefined;
  const homes = parseWith(indexSchema, index, indexName).weight_map;
  const folder = indexName.slice(0, indexName.lastIndexOf("/") + 1);
  const tensors = new Map<string, StoredTensor>();
  const weightFiles: WeightFile[] = [];
  for (const shard of new Set(Object.values(homes))) {
    const source = await files.open(folder + shard);
    if (!source)
      throw new PlanrunError(
        "model_corrupt",
        `${files.label} lacks the shard ${quote(shard)}, which ${indexName} lists`,
      );
    const header = await readSafetensorsHeader(source);
    weightFiles.push({ name: source.name, size: source.size, headerBytes: header.headerBytes });
    for (const [name, tensor] of header.tensors) if (homes[name] === shard) tensors.set(name, tensor);
  }
  return { tensors, weightFiles, indexName };
}

async function readNamed(files: ModelFiles, name: string): Promise<Checkpoint | undefined> {
  if (name.endsWith(INDEX_SUFFIX)) return readShards(files, name);
  const source = await files.open(name);
  if (!source) return undefined;
  const { tensors, headerBytes } = await readSafetensorsHeader(source);
  return { tensors, weightFiles: [{ name, size: source.size, headerBytes }] };
}

function isSafetensors(name: string): boolean {
  return name.endsWith(".safetensors") || name.endsWith(INDEX_SUFFIX);
}

export function demandSafetensors({ chosenFile }: ModelFiles): void {
  if (chosenFile === undefined || isSafetensors(chosenFile)) return;
  throw new PlanrunError(
    "model_unsupported",
    `${chosenFile} is not a safetensors file, the only weight format that planrun reads`,
  );
}

/** Finds a model's weights, single or sharded, and reads their headers only. */
export async function readCheckpoint(files: ModelFiles): Promise<Checkpoint> {
  const { label, chosenFile } = files;
  for (const name of chosenFile === undefined ? ["model.safetensors", `model${INDEX_SUFFIX}`] : [chosenFile]) {
    const checkpoint = await readNamed(files, name);
    if (checkpoint) return checkpoint;
  }
  if (chosenFile !== undefined) throw new PlanrunError("model_not_found", `${label} has no file ${quote(chosenFile)}`);

  const names = await files.list();
  const indexes = names.filter((name) => name.endsWith(INDEX_SUFFIX));
  const candidates = indexes.length > 0 ? indexes : names.filter(isSafetensors);
  const only = candidates.length === 1 ? await readNamed(files, candidates[0]) : undefined;
  if (only) return only;
  if (candidates.length > 1) {
    throw new PlanrunError("model_not_found", `${label} has several weights files: ${candidates.join(", ")}`, {
      hint: "name one as model.file; shards need their model.safetensors.index.json",
    });
  }
  const others = names.filter((name) => /\.(bin|pt|pth|gguf|onnx|h5)$/.test(name));
  throw new PlanrunError("model_not_found", `${label} has no model.safetensors`, {
    hint: others.length > 0 ? `planrun reads safetensors, not ${others.slice(0, 5).join(", ")}` : undefined,
  });
}
