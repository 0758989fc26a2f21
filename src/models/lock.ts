import { z } from "zod/v3";
import { canonicalJson, digestText } from "../host/digest.js";
import { PlanrunError } from "../host/errors.js";
import type { Disk, FileDigest, ModelFiles } from "../host/host.js";
import { parseVersioned } from "../plan/files.js";

export const LOCK_FILE = "planrun.lock";
const LOCK_VERSION = 1;
const MAX_LOCK_BYTES = 64 * 2 ** 20;

export const sha256Schema = z.string().regex(/^[0-9a-f]{64}$/, "must be a SHA-256 in hex");
export const fileDigestSchema = z.object({ size: z.number().int().min(0), sha256: sha256Schema });

const lockedModel = z
  .object({
    source: z.string().describe("A hub id, a URL without its secrets, or a path from the lock's folder."),
    revision: z.string().optional().describe("The revision that the plan names."),
    file: z.string().optional().describe("The weights file that the plan names."),
    commit: z.string().optional().describe("The hub commit that the revision stood for."),
    directory: z.string().optional().describe("Where pull --to put the files, from the lock's folder."),
    files: z.record(
      fileDigestSchema
        .extend({
          head: z.string().optional().describe("In base64, as much of its start as validation reads."),
          outline: z.string().optional().describe("In base64, a GGUF header without its tokenizer's long entries."),
        })
        .strict(),
    ),
    absent: z.array(z.string()).describe("Files that would be read if they were there."),
  })
  .strict();

export const lockSchema = z
  .object({
    lock_version: z.literal(LOCK_VERSION),
    models: z.array(lockedModel),
    seal: sha256Schema.describe("The digest of models, which shows an edit."),
  })
  .strict()
  .describe("The exact files of the models that plans name. planrun pull writes it.");

export type LockedModel = z.output<typeof lockedModel>;

/** What says which model of a lock a plan means. */
export function lockKey({ source, revision, file }: Pick<LockedModel, "source" | "revision" | "file">): string {
  return JSON.stringify([source, revision ?? null, file ?? null]);
}

export function lockText(entries: readonly LockedModel[]): string {
  const models = lockedModel
    .array()
    .parse(entries)
    .sort((a, b) => (lockKey(a) < lockKey(b) ? -1 : 1));
  return `${JSON.stringify({ lock_version: LOCK_VERSION, models, seal: digestText(canonicalJson(models)) }, null, 2)}\n`;
}

export function readLock(disk: Disk, path: string): LockedModel[] {
  const { models, seal } = parseVersioned(
    disk.read(path, MAX_LOCK_BYTES),
    path,
    lockSchema,
    "lock_version",
    LOCK_VERSION,
    "lock_invalid",
  );
  if (digestText(canonicalJson(models)) === seal) return models;
  throw new PlanrunError("lock_invalid", `${path} has been edited since it was written`, {
    hint: "restore it, or run planrun pull again",
  });
}

/** The path of the nearest lock, from a folder upward. */
export function findLock(disk: Disk, start: string | undefined): string {
  const first = disk.resolve(start, ".");
  for (let folder = first; ; folder = disk.folderOf(folder)) {
    if (disk.exists(disk.resolve(folder, LOCK_FILE))) return disk.resolve(folder, LOCK_FILE);
    if (disk.folderOf(folder) === folder)
      throw new PlanrunError("lock_invalid", `there is no ${LOCK_FILE} in ${first} or above it`, {
        hint: "planrun pull writes one",
      });
  }
}

/** How a file differs from what was expected of it, if it does. Either may be absent. */
export function fileDifference(
  name: string,
  expected: FileDigest | undefined,
  actual: FileDigest | undefined,
): string | undefined {
  if (expected?.sha256 === actual?.sha256) return undefined;
  if (!expected || !actual) return `${name} ${actual ? "has been added" : "is missing"}`;
  const size = actual.size === expected.size ? "" : `, ${actual.size} bytes for ${expected.size}`;
  return `${name} has changed (SHA-256 ${actual.sha256.slice(0, 12)} for ${expected.sha256.slice(0, 12)}${size})`;
}

/** The digests of those of these files that are on this machine, in order of name. */
export async function digestsOf(
  files: ModelFiles,
  names: readonly string[],
  fresh = false,
): Promise<Record<string, FileDigest>> {
  const digests: [string, FileDigest][] = [];
  for (const name of [...new Set(names)].sort()) {
    const digest = await files.digest(name, fresh);
    if (digest) digests.push([name, digest]);
  }
  return Object.fromEntries(digests);
}
