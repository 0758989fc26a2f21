import type { Host, ModelReference } from "../host/host.js";
import { formatDiagnostic } from "../plan/diagnostic.js";
import type { ExecutionPlan } from "../plan/execution-plan.js";
import { validate } from "../validate/validated.js";
import type { OpenOptions } from "./placement.js";
import { type ModelSession, openModelSession, type SessionOptions } from "./session.js";

export interface LoadOptions extends OpenOptions {
  /** In place of the plan's `model`. */
  readonly model?: string | ModelReference;
}

/** Validates a plan against this machine, and opens a session. */
export async function load(
  host: Host,
  plan: ExecutionPlan | string,
  options: LoadOptions & SessionOptions,
): Promise<ModelSession> {
  const { model, ...rest } = options;
  options.signal?.throwIfAborted();
  // Opening a session runs the model stage itself, for each device as it is tried.
  const validated = await validate(host, plan, { profile: "local" });
  for (const diagnostic of validated.diagnostics) {
    if (diagnostic.code !== "device_skipped") options.onNotice?.(formatDiagnostic(diagnostic));
  }
  return openModelSession(host, validated, model, rest);
}
