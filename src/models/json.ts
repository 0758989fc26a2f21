import type { z } from "zod/v3";
import { messageOf, PlanrunError } from "../host/errors.js";
import type { ModelFiles } from "../host/host.js";
import { decodeText, isRecord, parseJsonText } from "../host/text.js";
import { findingsOf } from "../plan/issues.js";

export type Json = Record<string, unknown>;

const LFS_POINTER = "version https://git-lfs";

/** A clone made without Git LFS has these short texts where the large files should be. */
export function refuseLfsPointer(name: string, head: Uint8Array): void {
  if (new TextDecoder().decode(head.subarray(0, LFS_POINTER.length)) !== LFS_POINTER) return;
  throw new PlanrunError("model_corrupt", `${name} is a Git LFS pointer, not the file itself`, {
    hint: "run `git lfs pull` in the model's folder",
  });
}

const STRING_OR_NOT_FINITE = /"[^"\\]*(?:\\.[^"\\]*)*"|-?Infinity|NaN/g;

/** Python writes numbers that JSON lacks. They become text, which any key that is read as a number refuses. */
function quoteNotFinite(text: string): string {
  return text.replace(STRING_OR_NOT_FINITE, (match) => (match[0] === '"' ? match : `"${match}"`));
}

export function parseJsonObject(name: string, bytes: Uint8Array): Json {
  refuseLfsPointer(name, bytes);
  let value: unknown;
  try {
    value = parseJsonText(decodeText(bytes), quoteNotFinite);
  } catch (error) {
    throw new PlanrunError("model_corrupt", `${name} is not valid JSON: ${messageOf(error)}`);
  }
  if (!isRecord(value)) throw new PlanrunError("model_corrupt", `${name} does not hold a JSON object`);
  return value;
}

export async function readJson(files: ModelFiles, name: string): Promise<Json | undefined> {
  const bytes = await files.read(name);
  return bytes && parseJsonObject(name, bytes);
}

/** Checks the keys of a model's file that `schema` names. A key that is null counts as absent. */
export function parseWith<Schema extends z.ZodTypeAny>(schema: Schema, json: Json, name: string): z.output<Schema> {
  const stated = Object.fromEntries(Object.entries(json).filter(([, value]) => value !== null));
  const result = schema.safeParse(stated);
  if (result.success) return result.data;
  const faults = findingsOf(result.error, schema, stated).slice(0, 10);
  throw new PlanrunError("model_unsupported", `${name}: ${faults.map(({ message }) => message).join("; ")}`, {
    hint: faults.find(({ hint }) => hint)?.hint,
  });
}
