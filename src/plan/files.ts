import { messageOf, PlanrunError } from "../host/errors.js";
import type { Disk } from "../host/host.js";
import { type Profile, profileSchema } from "../host/profile.js";
import { decodeText, parseJsonFile } from "../host/text.js";
import { fault, PlanError } from "./diagnostic.js";
import { ExecutionPlan, type ParseOptions } from "./execution-plan.js";
import { findingsOf } from "./issues.js";
import { MAX_PLAN_BYTES, sourceWithoutText } from "./source.js";

/** A plan file's text, and the options that parse it in its place. */
export function readPlanText(disk: Disk, file: string): [text: string, options: ParseOptions] {
  try {
    return [decodeText(disk.read(file, MAX_PLAN_BYTES)), { file, base: disk.folderOf(disk.resolve(undefined, file)) }];
  } catch (error) {
    const message = error instanceof PlanrunError ? error.message : `${file} is not UTF-8 or UTF-16 text`;
    throw new PlanError([sourceWithoutText(file).locate(fault("file_unreadable", [], message))]);
  }
}

/** A plan as a caller gives it: itself, or its file's path. */
export function planFrom(disk: Disk, given: ExecutionPlan | string): ExecutionPlan {
  if (typeof given === "string") return ExecutionPlan.parse(...readPlanText(disk, given));
  if (given instanceof ExecutionPlan) return given;
  throw new PlanrunError("input_invalid", "a plan must be a file's path or an ExecutionPlan");
}

/** Checks a profile that came from outside. `label` names it in the error. */
export function parseProfile(value: unknown, label: string): Profile {
  const result = profileSchema.safeParse(value);
  if (result.success) return result.data;
  const faults = findingsOf(result.error, profileSchema, value)
    .slice(0, 10)
    .map(({ message, hint }) => (hint ? `${message} (${hint})` : message));
  throw new PlanrunError("profile_invalid", `${label} is not a valid profile: ${faults.join("; ")}`);
}

export function readProfileFile(disk: Disk, file: string): Profile {
  const bytes = disk.read(file, MAX_PLAN_BYTES);
  let value: unknown;
  try {
    value = parseJsonFile(bytes);
  } catch (error) {
    throw new PlanrunError("profile_invalid", `${file} is not JSON: ${messageOf(error)}`);
  }
  return parseProfile(value, file);
}
