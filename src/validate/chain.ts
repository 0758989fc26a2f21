import type { HirModule } from "../graph/blocks.js";
import { type DeviceProfile, deviceName } from "../host/profile.js";
import type { Finding } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";
import { deviceChain, type PlacedDevice } from "../plan/structure.js";
import type { Program } from "../planner/program.js";
import { checkDevice } from "./device.js";
import type { Machine } from "./machine.js";
import { checkProgram } from "./model.js";

/** One device of a plan's chain. It can run the plan if there are no findings. */
export interface Candidate extends PlacedDevice {
  readonly profile?: DeviceProfile;
  readonly program?: Program;
  readonly findings: readonly Finding[];
}

/** Judges each device in turn, as it is asked for. Validation and loading both walk this, so they cannot disagree. */
export function* candidates(plan: PlanData, machine: Machine, model?: HirModule): Generator<Candidate> {
  for (const placed of deviceChain(plan)) {
    const { profile, findings } = checkDevice(plan, placed, machine);
    const fit =
      model && profile && findings.length === 0 ? checkProgram(plan, model, profile, placed.path) : { findings };
    yield { ...placed, profile, ...fit };
  }
}

export function reasonOf({ findings }: Candidate): string {
  return findings.map(({ message }) => message).join("; ");
}

/** Errors if no device passes; otherwise a warning for each one before the first that does. */
export function chooseDevice(
  chain: Iterable<Candidate>,
  firstMustPass: boolean,
): { chosen?: Candidate; findings: Finding[] } {
  const skipped: Candidate[] = [];
  for (const candidate of chain) {
    if (candidate.findings.length === 0) {
      const findings = skipped.map((earlier): Finding => {
        const message = `${deviceName(earlier.spec)} is skipped: ${reasonOf(earlier)}`;
        return { severity: "warning", code: "device_skipped", path: earlier.path, message };
      });
      return { chosen: candidate, findings };
    }
    skipped.push(candidate);
    if (firstMustPass) break;
  }
  const named = ({ spec, findings }: Candidate): Finding[] =>
    findings.map((finding) =>
      skipped.length > 1 ? { ...finding, message: `${deviceName(spec)}: ${finding.message}` } : finding,
    );
  return { findings: skipped.flatMap(named) };
}
