import { PlanrunError } from "./errors.js";
import { isRecord, quote, suggest } from "./text.js";

/** Refuses an options object with a key that would be ignored. */
export function demandKeys(owner: string, options: unknown, keys: readonly string[]): void {
  const unknown = isRecord(options) ? Object.keys(options).find((key) => !keys.includes(key)) : String(options);
  if (unknown !== undefined)
    throw new PlanrunError("input_invalid", `${owner} has no ${quote(unknown)}`, { hint: suggest(unknown, keys) });
}

export function demandCount(name: string, value: number): number {
  if (Number.isSafeInteger(value) && value > 0) return value;
  throw new PlanrunError("input_invalid", `${name} must be a whole number above 0, but is ${quote(value)}`);
}

export function demandAmong(name: string, value: string, allowed: readonly string[]): void {
  if (!allowed.includes(value))
    throw new PlanrunError("input_invalid", `there is no ${name} ${quote(value)}`, { hint: suggest(value, allowed) });
}
