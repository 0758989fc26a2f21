import { realpath } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { PlanrunError } from "../host/errors.js";
import { statIfPresent } from "./files.js";

/** What a command has read, so that none of it is replaced by what the command writes. */

let inputs: Set<string> | undefined;

/** For a command. A program that uses the library may run for ever, and keeps no list. */
export function watchInputs(): void {
  inputs = new Set();
}

export function noteInput(path: string): string {
  inputs?.add(path);
  return path;
}

/** The same for every path to one file, through links or in another case. Nothing for a device or a pipe, which loses nothing. */
async function identityOf(path: string): Promise<string | undefined> {
  const found = await statIfPresent(path);
  if (found) return found.isFile() ? realpath(path) : undefined;
  return join(await realpath(dirname(path)).catch(() => resolve(dirname(path))), basename(path));
}

/** `outputs` is by flag. It is for once the command has opened its inputs, and before it does its work. */
export async function demandOwnFiles(outputs: Readonly<Record<string, string | undefined>>): Promise<void> {
  const uses = new Map<string | undefined, string>();
  for (const path of inputs ?? []) uses.set(await identityOf(path), "which this command reads");
  for (const [flag, path] of Object.entries(outputs)) {
    const identity = path === undefined ? undefined : await identityOf(path);
    if (identity === undefined) continue;
    if (uses.has(identity))
      throw new PlanrunError("input_invalid", `${flag} would replace ${path}, ${uses.get(identity)}`, {
        hint: "name another file",
      });
    uses.set(identity, `which ${flag} writes`);
  }
}
