import { quote } from "../host/text.js";
import { dotted, type Finding, fault, type Path } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";

/** A setting that the format defines, and the values of it that the engine honours. `undefined` is leaving it out. */
type Support = readonly [path: Path, value: unknown, honoured: readonly unknown[]];

function settingsOf(plan: PlanData): Support[] {
  const absent = [undefined];
  return [
    ...Object.entries(plan.topology).map(([axis, ranks]): Support => [["topology", axis], ranks, [1]]),
    [["rank_devices"], plan.rank_devices, absent],
  ];
}

/** No key is accepted and ignored: whatever the engine would not act on is refused by name. */
export function unsupportedSettings(plan: PlanData): Finding[] {
  return settingsOf(plan)
    .filter(([, value, honoured]) => !honoured.includes(value))
    .map(([path, value, honoured]) => {
      const isKey = honoured[0] === undefined;
      const message = `this version of planrun cannot honour ${dotted(path)}${isKey ? "" : `: ${quote(value)}`}`;
      return {
        ...fault("unsupported", path, message, isKey ? "remove it" : `supported: ${honoured.join(", ")}`),
        atKey: isKey,
      };
    });
}
