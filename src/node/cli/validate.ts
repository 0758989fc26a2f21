import { type Diagnostic, formatDiagnostic, isError, PlanError } from "../../plan/diagnostic.js";
import { internalsOf } from "../../plan/execution-plan.js";
import { readPlanFile } from "../../plan/files.js";
import type { Report } from "../../validate/stages.js";
import { nodeHost } from "../host.js";
import { EXIT, paint, printJson } from "./terminal.js";

interface ValidateFlags {
  readonly profile?: string;
  readonly model?: string;
  readonly withModel?: true;
  readonly strict?: boolean;
  readonly format: "text" | "json";
}

async function validateFile(file: string, { profile, model, withModel }: ValidateFlags): Promise<Report> {
  try {
    const plan = await readPlanFile(nodeHost, file);
    const later = profile ?? model ?? withModel ?? internalsOf(plan).data.device_profile;
    if (later === undefined) return { stages: ["structure"], diagnostics: plan.validateStructure() };
    const { runStages } = await import("../../validate/stages.js");
    return await runStages(nodeHost, plan, { profile, model: model ?? withModel });
  } catch (error) {
    if (!(error instanceof PlanError)) throw error;
    return { stages: ["structure"], diagnostics: error.diagnostics };
  }
}

export async function validateCommand(paths: readonly string[], flags: ValidateFlags): Promise<void> {
  const all: Diagnostic[][] = [];
  const files = [];
  for (const file of paths) {
    const { stages, diagnostics } = await validateFile(file, flags);
    const valid = !diagnostics.some((diagnostic) => flags.strict || isError(diagnostic));
    all.push([...diagnostics]);
    files.push({ file, valid, stages });
    if (flags.format !== "text") continue;
    for (const diagnostic of diagnostics) console.log(formatDiagnostic(diagnostic));
    console.log(
      `${file}: ${paint(process.stdout, valid ? "green" : "red", valid ? "valid" : "refused")} (stages run: ${stages.join(", ")})`,
    );
  }
  const valid = files.every((file) => file.valid);
  if (flags.format === "json") printJson({ valid, diagnostics: all.flat(), files });
  if (!valid) process.exitCode = EXIT.refused;
}
