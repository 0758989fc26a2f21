import { deviceName } from "../host/profile.js";
import { quote } from "../host/text.js";
import { type Finding, fault, type Path } from "./diagnostic.js";
import type { PlanData } from "./schema.js";
import { worldSize } from "./structure.js";

/** What a device offers. Anything absent counts as missing. */
export interface DeviceCapabilities {
  readonly exact_completion?: boolean;
  readonly transfers?: boolean;
  readonly collectives?: boolean;
  readonly features?: readonly string[];
  readonly limits?: Readonly<Record<string, number>>;
}

/** What a session offers. Anything absent counts as missing. */
export interface SessionCapabilities {
  readonly persistent_cache?: boolean;
  readonly output_observation?: boolean;
  readonly activation_inspection?: boolean;
}

interface Need<Name> {
  readonly name: Name;
  readonly path: Path;
  readonly because?: string;
}

function unmet<Name extends string>(
  needs: Need<Name>[],
  available: Partial<Record<Name, boolean>>,
  owner: string,
): Finding[] {
  return needs
    .filter(({ name }, index) => available[name] !== true && needs.findIndex((need) => need.name === name) === index)
    .map(({ name, path, because }) =>
      fault(
        "capability_missing",
        path,
        `the ${owner} lacks the capability ${name}${because ? `, which ${because}` : ""}`,
      ),
    );
}

function stated<Name extends string>(names: readonly Name[], flags: Record<Name, boolean>, key: string): Need<Name>[] {
  return names.filter((name) => flags[name]).map((name) => ({ name, path: [key, name] }));
}

export function missingDeviceCapabilities(plan: PlanData, available: DeviceCapabilities): Finding[] {
  const key = "required_device_capabilities";
  const { features = [], limits = {} } = plan[key];
  const needs = stated(["exact_completion", "transfers", "collectives"] as const, plan[key], key);
  if (worldSize(plan.topology) > 1)
    needs.push({ name: "collectives", path: ["topology"], because: "several ranks need" });
  const placement = plan.drafting.mode === "external" ? plan.drafting.placement : undefined;
  if (placement?.mode === "device" && deviceName(placement.device) !== deviceName(plan.device)) {
    needs.push({ name: "transfers", path: ["drafting", "placement"], because: "a drafter on another device needs" });
  }

  const findings = unmet(needs, available, "device");
  for (const [index, feature] of features.entries()) {
    if (available.features?.includes(feature)) continue;
    findings.push(fault("feature_missing", [key, "features", index], `the device lacks the feature ${quote(feature)}`));
  }
  const offered = new Map(Object.entries(available.limits ?? {}));
  for (const [name, wanted] of Object.entries(limits)) {
    const value = offered.get(name);
    // WebGPU's two alignment limits are named min..., and lower is better.
    if (value !== undefined && (name.startsWith("min") ? value <= wanted : value >= wanted)) continue;
    const has = value === undefined ? `has no limit ${quote(name)}` : `has ${name} ${value}`;
    findings.push(fault("limit_unmet", [key, "limits", name], `the device ${has}, and the plan requires ${wanted}`));
  }
  return findings;
}

export function missingSessionCapabilities(plan: PlanData, available: SessionCapabilities): Finding[] {
  const key = "required_session_capabilities";
  const needs = stated(["persistent_cache", "output_observation", "activation_inspection"] as const, plan[key], key);
  if (plan.inspect.length > 0)
    needs.push({ name: "activation_inspection", path: ["inspect"], because: "inspect needs" });
  return unmet(needs, available, "session");
}
