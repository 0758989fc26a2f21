import type { ErrorObject } from "ajv";
import { messageOf, PlanrunError } from "../host/errors.js";
import type { Disk } from "../host/host.js";
import { isRecord, quote } from "../host/text.js";
import { capped, type Diagnostic, dotted, type Finding, fault, type Path } from "../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { readPlanText } from "../plan/files.js";
import { valueAt } from "../plan/issues.js";
import { parseSource } from "../plan/source.js";

function findingOf(error: ErrorObject, plan: unknown): Finding {
  const { instancePath, params, parentSchema } = error;
  const parts = instancePath
    .split("/")
    .slice(1)
    .map((part) => part.replaceAll("~1", "/").replaceAll("~0", "~"));
  const path: Path = parts.map((part, depth) =>
    Array.isArray(valueAt(plan, parts.slice(0, depth))) ? Number(part) : part,
  );
  const key: string | undefined = params.missingProperty ?? params.additionalProperty;
  const allowed: unknown[] | undefined =
    params.allowedValues ?? ("allowedValue" in params ? [params.allowedValue] : undefined);
  const hint = [allowed && `allowed: ${allowed.map(quote).join(", ")}`, parentSchema?.description]
    .filter(Boolean)
    .join(". ");
  const rule =
    key === undefined
      ? `${dotted(path)} ${error.message}, but is ${quote(valueAt(plan, path))}`
      : `${dotted([...path, key])} is ${params.missingProperty ? "required" : "not allowed"}`;
  return fault(
    "policy_violation",
    key === undefined ? path : [...path, key],
    `by the policy, ${rule}`,
    hint || undefined,
  );
}

/**
 * A team's own JSON Schema, as a check of plans. It sees each plan resolved, with every default filled in and sizes in
 * bytes, so that leaving a key out, or setting it in a base, does not get round a rule.
 */
export async function readTeamPolicy(disk: Disk, file: string): Promise<(plan: ExecutionPlan) => Diagnostic[]> {
  const { value: schema } = parseSource(readPlanText(disk, file)[0], file);
  const draft = isRecord(schema) ? String(schema.$schema) : "";
  const Ajv = draft.includes("2020-12")
    ? (await import("ajv/dist/2020.js")).Ajv2020
    : draft.includes("2019-09")
      ? (await import("ajv/dist/2019.js")).Ajv2019
      : (await import("ajv")).Ajv;
  try {
    // A misspelt keyword stays an error, since it would otherwise be a rule that passes everything.
    const check = new Ajv({
      allErrors: true,
      verbose: true,
      strictTypes: false,
      strictTuples: false,
      validateFormats: false,
    }).compile(schema as object);
    if ("$async" in check) throw new Error("it is asynchronous");
    return (plan) => {
      const { data, source } = internalsOf(plan);
      if (check(data)) return [];
      // A failed `if` only repeats what its branch has said.
      const errors = (check.errors ?? []).filter(({ keyword }) => keyword !== "if");
      return capped(errors.map((error) => findingOf(error, data))).map(source.locate);
    };
  } catch (cause) {
    throw new PlanrunError("input_invalid", `the policy ${file} is not a usable JSON Schema: ${messageOf(cause)}`, {
      cause,
    });
  }
}
