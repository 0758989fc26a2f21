import { randomUUID } from "node:crypto";
import { type FileHandle, mkdir, open, rename, rm, stat, writeFile } from "node:fs/promises";
import { dirname, isAbsolute } from "node:path";
import { messageOf, PlanrunError } from "../host/errors.js";
import type { ByteSource } from "../host/host.js";
import { formatBytes, quote } from "../host/text.js";

const REASONS: Record<string, string> = {
  ENOENT: "there is no such file",
  ENOTDIR: "there is no such file",
  EISDIR: "it is a folder",
  EACCES: "permission is denied",
  ENOSPC: "the disk is full",
  EROFS: "the file system is read-only",
};

export function errorCodeOf(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException | undefined)?.code;
}

export function reasonOf(error: unknown): string {
  return REASONS[errorCodeOf(error) ?? ""] ?? messageOf(error);
}

async function withFile<T>(path: string, use: (file: FileHandle) => Promise<T>): Promise<T> {
  let file: FileHandle | undefined;
  try {
    file = await open(path);
    return await use(file);
  } catch (cause) {
    if (cause instanceof PlanrunError) throw cause;
    throw new PlanrunError("file_unreadable", `${path} cannot be read: ${reasonOf(cause)}`, { cause });
  } finally {
    await file?.close();
  }
}

/** Reads to the end, which for a pipe is not known beforehand. */
export function readSmallFile(path: string, maxBytes: number): Promise<Uint8Array> {
  return withFile(path, async (file) => {
    const parts: Uint8Array[] = [];
    const expected = (await file.stat()).size;
    for (let total = 0; Math.max(expected, total) <= maxBytes; ) {
      const { bytesRead, buffer } = await file.read(Buffer.allocUnsafe(Math.max(expected - total, 4096)));
      if (bytesRead === 0) return Buffer.concat(parts);
      parts.push(buffer.subarray(0, bytesRead));
      total += bytesRead;
    }
    throw new PlanrunError("file_unreadable", `${path} is larger than the limit of ${formatBytes(maxBytes)}`);
  });
}

export async function statIfPresent(path: string): Promise<import("node:fs").Stats | undefined> {
  try {
    return await stat(path);
  } catch (cause) {
    if (["ENOENT", "ENOTDIR", "ENAMETOOLONG"].includes(errorCodeOf(cause) ?? "")) return undefined;
    throw new PlanrunError("file_unreadable", `${path} cannot be read: ${reasonOf(cause)}`, { cause });
  }
}

/** Opens the file for each read, so at most one is open at a time, and refuses one that has changed since the first. */
export async function openFileSource(path: string, name: string): Promise<ByteSource | undefined> {
  const first = await statIfPresent(path);
  if (!first) return undefined;
  const changed = (): PlanrunError => new PlanrunError("model_corrupt", `${name} changed while it was being read`);
  const read: ByteSource["read"] = (offset, target) =>
    withFile(path, async (file) => {
      for (let done = 0; done < target.length; ) {
        const { bytesRead } = await file.read(target, done, target.length - done, offset + done);
        if (bytesRead === 0) throw changed();
        done += bytesRead;
      }
      const now = await file.stat();
      if (now.size !== first.size || now.mtimeMs !== first.mtimeMs) throw changed();
    });
  return { name, size: first.size, read };
}

/** A name from a model's own files, which must stay within the model's folder. */
export function containedName(name: string): string {
  if (isAbsolute(name) || /[\\\0]/.test(name) || name.split("/").some((part) => part === ".." || part === "")) {
    throw new PlanrunError("model_corrupt", `the file name ${quote(name)} leads outside the model's folder`);
  }
  return name;
}

/** Makes `path` through a temporary name beside it, so that no reader sees it half made. */
export async function replaceAtomically(path: string, create: (temporary: string) => Promise<void>): Promise<void> {
  const temporary = `${path}.${randomUUID()}.tmp`;
  await mkdir(dirname(path), { recursive: true });
  try {
    await create(temporary);
    await rename(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
}

export function writeAtomically(path: string, data: string | Uint8Array): Promise<void> {
  return replaceAtomically(path, (temporary) => writeFile(temporary, data));
}
