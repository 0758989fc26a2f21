import { messageOf, PlanrunError } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { type Profile, profileSchema } from "../host/profile.js";
import { decodeText, parseJsonFile } from "../host/text.js";
import { fault, PlanError } from "./diagnostic.js";
import { ExecutionPlan } from "./execution-plan.js";
import { findingsOf } from "./issues.js";
import { MAX_PLAN_BYTES, sourceWithoutText } from "./source.js";

export async function readPlanFile(host: Host, file: string): Promise<ExecutionPlan> {
  let text: string;
  try {
    text = decodeText(await host.readFile(file, MAX_PLAN_BYTES));
  } catch (error) {
    const message = error instanceof PlanrunError ? error.message : `${file} is not UTF-8 or UTF-16 text`;
    throw new PlanError([sourceWithoutText(file).locate(fault("file_unreadable", [], message))]);
  }
  return ExecutionPlan.parse(text, { file, base: host.folderOf(host.resolvePath(undefined, file)) });
}

/** Checks a profile that came from outside. `label` names it in the error. */
export function parseProfile(value: unknown, label: string): Profile {
  const result = profileSchema.safeParse(value);
  if (result.success) return result.data;
  const faults = findingsOf(result.error, profileSchema, value).map(({ message, hint }) =>
    hint ? `${message} (${hint})` : message,
  );
  throw new PlanrunError("profile_invalid", `${label} is not a valid profile: ${faults.join("; ")}`);
}

export async function readProfileFile(host: Host, file: string): Promise<Profile> {
  const bytes = await host.readFile(file, MAX_PLAN_BYTES);
  let value: unknown;
  try {
    value = parseJsonFile(bytes);
  } catch (error) {
    throw new PlanrunError("profile_invalid", `${file} is not JSON: ${messageOf(error)}`);
  }
  return parseProfile(value, file);
}
