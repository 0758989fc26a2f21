import { readdir } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { PlanrunError } from "../host/errors.js";
import type { ModelFiles, ModelReference, TransferOptions } from "../host/host.js";
import { quote } from "../host/text.js";
import { nodeDisk } from "./disk.js";
import { containedName, openFileSource, statIfPresent } from "./files.js";

/** For configs and tokenizers. The largest real ones are a quarter of this. */
export const MAX_SMALL_FILE_BYTES = 128 * 2 ** 20;

export function folderFiles(folder: string, chosenFile?: string): ModelFiles {
  const pathOf = (name: string): string => join(folder, containedName(name));
  return {
    label: folder,
    chosenFile,
    list: async () => (await readdir(folder)).sort(),
    read: async (name) =>
      (await statIfPresent(pathOf(name))) ? nodeDisk.read(pathOf(name), MAX_SMALL_FILE_BYTES) : undefined,
    open: async (name) => openFileSource(pathOf(name), name),
    missingBytes: async () => 0,
    fetch: async () => {},
  };
}

const HUB_ID = /^(\w[\w.-]*\/\w[\w.-]*)(?:@([^:]+))?(?::(.+))?$/;

/** A path that exists comes before a hub id of the same spelling. */
export async function openModelFiles(
  { source, revision, file }: ModelReference,
  base: string | undefined,
  options: TransferOptions,
): Promise<ModelFiles> {
  if (/^[a-z][a-z0-9+.-]+:\/\//i.test(source)) {
    throw new PlanrunError("model_unsupported", "a model cannot be loaded from a URL", {
      hint: "name a folder, or a hub id as org/repo",
    });
  }
  const path = resolve(base ?? "", source);
  const found = await statIfPresent(path);
  if (found) {
    if (revision !== undefined)
      throw new PlanrunError("model_unsupported", `model.revision is for hub models, and ${path} is on disk`);
    if (found.isDirectory()) return folderFiles(path, file);
    if (file !== undefined)
      throw new PlanrunError("model_unsupported", `model.file needs a folder or a hub id, and ${path} is a file`);
    return folderFiles(dirname(path), basename(path));
  }

  const [, repository, inlineRevision, quantization] = HUB_ID.exec(source) ?? [];
  if (repository === undefined) {
    throw new PlanrunError("model_not_found", `the model ${quote(source)} was not found: there is no ${path}`, {
      hint: "a hub model is named as org/repo",
    });
  }
  if (quantization !== undefined) {
    throw new PlanrunError(
      "model_unsupported",
      `${quote(`:${quantization}`)} picks a GGUF file, and planrun reads only safetensors`,
    );
  }
  if (revision !== undefined && (inlineRevision ?? revision) !== revision) {
    throw new PlanrunError(
      "model_unsupported",
      `the model names two revisions, ${quote(inlineRevision)} and ${quote(revision)}`,
    );
  }
  const { openHubRepository } = await import("./hub/repository.js");
  return openHubRepository(repository, revision ?? inlineRevision ?? "main", file, options);
}
