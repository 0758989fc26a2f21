import type { Host, ModelReference } from "../host/host.js";
import { formatDiagnostic } from "../plan/diagnostic.js";
import type { ExecutionPlan } from "../plan/execution-plan.js";
import { type ValidatedPlan, validate } from "../validate/validated.js";
import type { OpenOptions } from "./placement.js";
import { type ModelSession, openModelSession, type SessionOptions } from "./session.js";

export interface LoadOptions extends OpenOptions {
  /** In place of the plan's `model`. */
  readonly model?: string | ModelReference;
}

/** Without the model stage, which placing a model runs itself, for each device as it is tried. */
export async function validateHere(
  host: Host,
  plan: ExecutionPlan | string,
  options: OpenOptions,
): Promise<ValidatedPlan> {
  options.signal?.throwIfAborted();
  const validated = await validate(host, plan, { profile: "local" });
  for (const diagnostic of validated.diagnostics) {
    if (diagnostic.code !== "device_skipped") options.onNotice?.(formatDiagnostic(diagnostic));
  }
  return validated;
}

/** Validates a plan against this machine, and opens a session. */
export async function load(
  host: Host,
  plan: ExecutionPlan | string,
  { model, ...options }: LoadOptions & SessionOptions,
): Promise<ModelSession> {
  return openModelSession(host, await validateHere(host, plan, options), model, options);
}
