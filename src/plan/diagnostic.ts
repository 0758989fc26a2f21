import { PlanrunError } from "../host/errors.js";

export type Path = readonly (string | number)[];

/** A fault or a warning, before it is given a position in a file. */
export interface Finding {
  readonly severity: "error" | "warning";
  readonly code: string;
  readonly path: Path;
  readonly message: string;
  readonly hint?: string;
  /** Point at the key, not at its value. */
  readonly atKey?: boolean;
}

export interface Diagnostic {
  /** `<plan>` for a plan that was not read from a file. */
  readonly file: string;
  /** From 1. */
  readonly line: number;
  /** From 1. */
  readonly column: number;
  /** A JSON Pointer into the plan. */
  readonly path: string;
  readonly severity: "error" | "warning";
  readonly code: string;
  readonly message: string;
  readonly hint?: string;
}

export function fault(code: string, path: Path, message: string, hint?: string): Finding {
  return { severity: "error", code, path, message, hint };
}

export function warning(code: string, path: Path, message: string, hint?: string): Finding {
  return { severity: "warning", code, path, message, hint };
}

export function isError(item: { readonly severity: string }): boolean {
  return item.severity === "error";
}

/** A path as messages write it: `fallback[0].device`. */
export function dotted(path: Path): string {
  const text = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("");
  return text.replace(/^\./, "") || "the document";
}

export function pointer(path: Path): string {
  return path.map((part) => `/${String(part).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
}

export function formatDiagnostic({ file, line, column, severity, code, message, hint }: Diagnostic): string {
  return `${file}:${line}:${column}: ${severity}[${code}]: ${message}${hint ? `\n  hint: ${hint}` : ""}`;
}

/** A refused plan, with all that was found. */
export class PlanError extends PlanrunError {
  override name = "PlanError";
  readonly diagnostics: readonly Diagnostic[];

  constructor(diagnostics: readonly Diagnostic[]) {
    super("plan_invalid", diagnostics.filter(isError).map(formatDiagnostic).join("\n"));
    this.diagnostics = diagnostics;
  }
}
