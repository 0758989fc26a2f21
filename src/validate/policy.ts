import { PlanrunError } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { type DeviceSpec, deviceName, type Profile } from "../host/profile.js";
import { quote, suggest } from "../host/text.js";
import { EXAMPLE_SELECTORS, isSelector, selects } from "../plan/device-names.js";

/** Which devices may be chosen, and in what order. Each entry is `backend` or `backend/device`. */
export interface DevicePolicy {
  /** The only candidates. Default: all but `reference`. */
  readonly allow?: readonly string[];
  readonly deny?: readonly string[];
  /** These come first, in this order, whatever their speed. */
  readonly prefer?: readonly string[];
  /** How the others are ranked. Default: `cost_model`. */
  readonly strategy?: "cost_model" | "benchmark";
}

/** What the PLANRUN_ variables ask for. */
export interface Steering extends DevicePolicy {
  readonly device?: string;
  readonly chain?: readonly string[];
}

export function presentDevices({ devices }: Profile): string {
  return `present: ${devices.map(deviceName).join(", ") || "none"}`;
}

/** `where` names the setting that a misspelt entry came from. */
export function checkSelectors(selectors: readonly string[], where: string, profile: Profile): readonly string[] {
  if (!Array.isArray(selectors)) throw new PlanrunError("input_invalid", `${where} must be a list`);
  for (const selector of selectors) {
    if (typeof selector === "string" && isSelector(selector)) continue;
    throw new PlanrunError(
      "input_invalid",
      `${where} names ${quote(selector)}, which is no device; ${presentDevices(profile)}`,
      { hint: suggest(selector, EXAMPLE_SELECTORS) },
    );
  }
  return selectors;
}

export function readSteering(host: Host, profile: Profile): Steering {
  const list = (name: string): readonly string[] | undefined => {
    const entries =
      host
        .environment(name)
        ?.split(/[,;\s]+/)
        .filter(Boolean) ?? [];
    return entries.length === 0 ? undefined : checkSelectors(entries, name, profile);
  };
  const [device, second] = list("PLANRUN_DEVICE") ?? [];
  if (second)
    throw new PlanrunError("input_invalid", "PLANRUN_DEVICE names several devices", {
      hint: "PLANRUN_DEVICE_CHAIN takes a list",
    });
  return {
    device,
    chain: list("PLANRUN_DEVICE_CHAIN"),
    allow: list("PLANRUN_DEVICES"),
    deny: list("PLANRUN_DENY_DEVICES"),
    prefer: list("PLANRUN_PREFER_DEVICES"),
  };
}

/** A policy and the environment together. The environment can narrow and reorder a policy, and never widen it. */
export class Chooser {
  readonly #policy: DevicePolicy;
  readonly #steering: Steering;

  constructor(policy: DevicePolicy = {}, steering: Steering = {}) {
    this.#policy = policy;
    this.#steering = steering;
  }

  /** The devices that the environment asks for, to be tried in order. */
  get requested(): readonly string[] | undefined {
    const { device, chain } = this.#steering;
    return device === undefined ? chain : [device, ...(chain ?? [])];
  }

  /** Why a device may not be used. With `named`, someone asked for it by name. */
  blocker(spec: DeviceSpec, named = false): string | undefined {
    const lists = (list: readonly string[] | undefined): boolean | undefined =>
      list?.some((selector) => selects(selector, spec));
    const [policy, steering] = [this.#policy, this.#steering];
    if (lists(policy.deny)) return "the policy denies it";
    if (lists(steering.deny)) return "PLANRUN_DENY_DEVICES denies it";
    if (lists(policy.allow) === false) return "the policy does not allow it";
    if (lists(steering.allow) === false) return "PLANRUN_DEVICES does not allow it";
    return spec.backend === "reference" && !(named || policy.allow || steering.allow)
      ? "it is chosen only when allowed by name"
      : undefined;
  }

  /** A device's place among the preferred ones; `Infinity` if it has none. */
  preference(spec: DeviceSpec): number {
    const index = [...(this.#steering.prefer ?? []), ...(this.#policy.prefer ?? [])].findIndex((selector) =>
      selects(selector, spec),
    );
    return index < 0 ? Number.POSITIVE_INFINITY : index;
  }

  /** The preferred devices first, and otherwise the quickest. */
  rank<T extends { readonly spec: DeviceSpec; readonly seconds: number }>(options: readonly T[]): T[] {
    return options.toSorted((a, b) => this.preference(a.spec) - this.preference(b.spec) || a.seconds - b.seconds || 0);
  }
}
