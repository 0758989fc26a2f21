import type { Profile } from "../host/profile.js";
import { type Finding, fault, warning } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";

/** The part of the device stage that holds for every device of a machine: a browser has no files to write. */
export function checkRuntime({ prepared_checkpoint_cache, compile }: PlanData, { runtime }: Profile): Finding[] {
  if (runtime !== "browser") return [];
  const findings: Finding[] = [];
  if (prepared_checkpoint_cache) {
    const message = "prepared_checkpoint_cache needs a disk, which a browser lacks";
    findings.push({ ...fault("node_only", ["prepared_checkpoint_cache"], message, "remove it"), atKey: true });
  }
  if (compile.mode === "aot")
    findings.push(
      warning("node_only", ["compile", "mode"], "a browser keeps no compiled Program, so aot compiles at each load"),
    );
  return findings;
}
