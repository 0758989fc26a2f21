import type { HirModule } from "../graph/blocks.js";
import { isRefusal } from "../host/errors.js";
import { type DeviceProfile, usableBytes } from "../host/profile.js";
import { formatBytes } from "../host/text.js";
import { type Finding, fault, type Path } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";
import { planModel } from "../planner/plan-model.js";
import { type Program, regionBytes } from "../planner/program.js";

/** The part of stage 3 that holds on any device. */
export function checkModel({ limits }: PlanData, model: HirModule): Finding[] {
  if (limits.context_tokens === undefined || limits.context_tokens <= model.contextTokens) return [];
  const message = `limits.context_tokens is ${limits.context_tokens}, and the model's context is ${model.contextTokens} tokens`;
  return [fault("context_too_long", ["limits", "context_tokens"], message)];
}

function checkBudgets({ limits }: PlanData, program: Program, device: DeviceProfile, path: Path): Finding[] {
  const needed = regionBytes(program);
  const budgets = [
    [limits.device_memory_bytes, ["limits", "device_memory_bytes"], "limits.device_memory_bytes is"],
    [usableBytes(device), path, "the device has"],
  ] as const;
  const parts = `${formatBytes(regionBytes(program, ["weight"]))} of weights and ${formatBytes(regionBytes(program, ["state"]))} of state`;
  return budgets.flatMap(([budget, at, what]) => {
    if (budget === undefined || needed <= budget) return [];
    const message = `the plan needs ${needed} bytes (${formatBytes(needed)}) of device memory, and ${what} ${budget}`;
    return [
      fault("over_budget", at, message, `that includes ${parts}; see weight_transformation and limits.context_tokens`),
    ];
  });
}

/** The part of stage 3 that depends on the device. Budgets are checked on the very Program that would run. */
export function checkProgram(
  plan: PlanData,
  model: HirModule,
  device: DeviceProfile,
  path: Path,
): { program?: Program; findings: Finding[] } {
  try {
    const program = planModel(plan, model, device);
    return { program, findings: checkBudgets(plan, program, device, path) };
  } catch (error) {
    if (!isRefusal(error)) throw error;
    return { findings: [fault(error.code, path, error.message, error.hint)] };
  }
}
