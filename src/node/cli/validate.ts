import { isAbsolute, sep } from "node:path";
import { pathToFileURL } from "node:url";
import { printable } from "../../host/text.js";
import { type Diagnostic, isError } from "../../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { githubAnnotation, sarifLog } from "../../validate/render.js";
import type { Report } from "../../validate/stages.js";
import { nodeHost } from "../host.js";
import { VERSION } from "../package.js";
import { readPlans } from "./plan-paths.js";
import { diagnosticText, EXIT, paint, printJson } from "./terminal.js";

interface ValidateFlags {
  readonly profile?: string;
  readonly model?: string;
  readonly withModel?: true;
  readonly locked?: true;
  readonly policy?: string;
  readonly strict?: boolean;
  readonly format: "text" | "json" | "github" | "sarif";
}

interface Verdict {
  readonly file: string;
  readonly valid: boolean;
  /** Empty for a base that is no whole plan. */
  readonly stages: readonly string[];
  readonly diagnostics: readonly Diagnostic[];
}

async function laterStages(
  plan: ExecutionPlan,
  { profile, locked, model, withModel = locked }: ValidateFlags,
): Promise<Report> {
  const asked = profile ?? model ?? withModel ?? internalsOf(plan).data.device_profile;
  if (asked === undefined) return { stages: ["structure"], diagnostics: plan.validateStructure() };
  const { runStages } = await import("../../validate/stages.js");
  return runStages(nodeHost, plan, { profile, locked, model: model ?? withModel });
}

/** A fault in a base is found once for each plan that extends it. */
function firstSightings(): (diagnostic: Diagnostic) => boolean {
  const seen = new Set<string>();
  return ({ file, line, column, message }) => seen.size < seen.add(JSON.stringify([file, line, column, message])).size;
}

function textReport(
  verdicts: readonly Verdict[],
  others: readonly string[],
  show: (diagnostic: Diagnostic) => string,
): string[] {
  const isNew = firstSightings();
  return [
    ...verdicts.flatMap(({ file, valid, stages, diagnostics }) => {
      const outcome = `${paint(process.stdout, valid ? "green" : "red", valid ? "valid" : "refused")} (stages run: ${stages.join(", ")})`;
      return [
        ...diagnostics.filter(isNew).map(show),
        `${printable(file)}: ${stages.length === 0 ? "a base, checked through the plans that extend it" : outcome}`,
      ];
    }),
    ...others.map((file) => `${printable(file)}: passed over, as it is no plan`),
  ];
}

function uriOf(file: string): string {
  return isAbsolute(file) ? pathToFileURL(file).href : file.split(sep).map(encodeURIComponent).join("/");
}

export async function validateCommand(paths: readonly string[], flags: ValidateFlags): Promise<void> {
  const policy =
    flags.policy === undefined
      ? undefined
      : await (await import("../../validate/team-policy.js")).readTeamPolicy(nodeHost.disk, flags.policy);
  const { plans, others } = await readPlans(paths);
  const verdicts: Verdict[] = [];
  for (const { file, plan, diagnostics: faults } of plans) {
    const report = plan
      ? await laterStages(plan, flags)
      : { stages: faults.length > 0 ? ["structure"] : [], diagnostics: faults };
    const diagnostics = [...report.diagnostics, ...((plan && policy?.(plan)) ?? [])];
    verdicts.push({
      file,
      valid: !diagnostics.some((diagnostic) => flags.strict || isError(diagnostic)),
      stages: report.stages,
      diagnostics,
    });
  }

  const valid = verdicts.every((verdict) => verdict.valid);
  const diagnostics = verdicts.flatMap((verdict) => verdict.diagnostics).filter(firstSightings());
  if (flags.format === "json")
    printJson({ valid, diagnostics, files: verdicts.map(({ diagnostics: _, ...verdict }) => verdict) });
  else if (flags.format === "sarif") printJson(sarifLog(diagnostics, VERSION, uriOf));
  else
    console.log(
      textReport(
        verdicts,
        others,
        flags.format === "github" ? githubAnnotation : (found) => diagnosticText(process.stdout, found),
      ).join("\n"),
    );
  if (!valid) process.exitCode = EXIT.refused;
}
