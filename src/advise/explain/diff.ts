import { canonicalJson } from "../../host/digest.js";
import { type DeviceSpec, deviceName } from "../../host/profile.js";
import { formatBytes, isRecord, printable } from "../../host/text.js";
import { type Diagnostic, dotted, formatDiagnostic, isError, type Path, pointer } from "../../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { type Explanation, MEMORY_KINDS } from "./explanation.js";

/** One plan of a diff. With no model there is no explanation, and a refused plan has errors in its place. */
export interface Side {
  readonly plan: ExecutionPlan;
  readonly explanation?: Explanation;
  readonly diagnostics: readonly Diagnostic[];
}

interface Outcome extends Partial<Pick<Explanation, "memory" | "dispatches_per_token" | "download_bytes">> {
  readonly valid: boolean;
  readonly digest: string;
  readonly device?: DeviceSpec;
  readonly diagnostics: readonly Diagnostic[];
}

/** What `planrun diff --format json` prints. An absent value is null. */
export interface PlanDiff {
  readonly changes: readonly {
    readonly path: string;
    readonly key: string;
    readonly old: unknown;
    readonly new: unknown;
  }[];
  readonly old: Outcome;
  readonly new: Outcome;
  /** Present if both plans could be planned. */
  readonly effects: readonly {
    readonly name: string;
    readonly label: string;
    readonly old: number;
    readonly new: number;
    readonly change: number;
  }[];
}

function changesOf(before: unknown, after: unknown, path: Path): PlanDiff["changes"] {
  if (canonicalJson(before ?? null) === canonicalJson(after ?? null)) return [];
  if (!isRecord(before) || !isRecord(after))
    return [{ path: pointer(path), key: dotted(path), old: before ?? null, new: after ?? null }];
  return Object.keys({ ...before, ...after }).flatMap((key) =>
    path.length === 0 && key === "$schema" ? [] : changesOf(before[key], after[key], [...path, key]),
  );
}

function outcomeOf({ plan, explanation, diagnostics }: Side): Outcome {
  const { device, memory, dispatches_per_token, download_bytes } = explanation ?? {};
  return {
    valid: !diagnostics.some(isError),
    digest: plan.digest(),
    device,
    memory,
    dispatches_per_token,
    download_bytes,
    diagnostics,
  };
}

export function diffPlans(before: Side, after: Side): PlanDiff {
  const [a, b] = [before.explanation, after.explanation];
  const measures = [
    ["device_bytes", "device memory"],
    ...MEMORY_KINDS,
    ["host_bytes", "host memory"],
    ["disk_bytes", "checkpoint on disk"],
  ] as const;
  const figures =
    a && b
      ? [
          ...measures.map(([name, label]) => ({ name, label, old: a.memory[name], new: b.memory[name] })),
          ...(["from_disk", "to_device"] as const)
            .map((way) => ({
              name: `${way}_bytes`,
              label: `moved ${way.replace("_", " the ")} a token`,
              old: a.tiers.bytes_per_token[way],
              new: b.tiers.bytes_per_token[way],
            }))
            .filter((figure) => figure.old + figure.new > 0),
          {
            name: "dispatches_per_token",
            label: "dispatches a token",
            old: a.dispatches_per_token,
            new: b.dispatches_per_token,
          },
        ]
      : [];
  return {
    changes: changesOf(internalsOf(before.plan).data, internalsOf(after.plan).data, []),
    old: outcomeOf(before),
    new: outcomeOf(after),
    effects: figures.map((figure) => ({ ...figure, change: figure.new - figure.old })),
  };
}

type Table = readonly (readonly string[])[];

function tablesOf(
  diff: PlanDiff,
  code: (text: string) => string,
): { settings: Table; effects: Table; notes: string[] } {
  const value = (stated: unknown): string => (stated === null ? "not set" : code(JSON.stringify(stated)));
  const figures = diff.effects.map(({ name, label, old, new: now, change }) => {
    const show = name.endsWith("_bytes") ? formatBytes : String;
    const sign = change < 0 ? "-" : "+";
    const share = old === 0 ? "" : ` (${sign}${Math.abs((100 * change) / old).toFixed(1)}%)`;
    return [label, show(old), show(now), change === 0 ? "" : `${sign}${show(Math.abs(change))}${share}`];
  });
  const [from, to] = [diff.old.device, diff.new.device].map((device) => (device ? deviceName(device) : ""));
  const refusals = (["old", "new"] as const).flatMap((side) =>
    diff[side].valid ? [] : [`The ${side} plan is refused.`],
  );
  return {
    settings:
      diff.changes.length === 0
        ? []
        : [
            ["setting", "old", "new"],
            ...diff.changes.map((change) => [code(change.key), value(change.old), value(change.new)]),
          ],
    effects:
      figures.length === 0
        ? []
        : [
            ["effect", "old", "new", "change"],
            ["device", code(from), code(to), from === to ? "" : "changed"],
            ...figures,
          ],
    notes: [
      ...(diff.changes.length === 0 ? ["The plans make the same choices."] : []),
      ...refusals,
      ...(figures.length === 0 && refusals.length === 0
        ? ["No model is named, so the effect on memory is not known; give one with --model."]
        : []),
    ],
  };
}

function faultsOf(diff: PlanDiff): string {
  return [...diff.old.diagnostics, ...diff.new.diagnostics]
    .filter(isError)
    .map((diagnostic) => formatDiagnostic(diagnostic))
    .join("\n");
}

export function diffText(diff: PlanDiff): string {
  const { settings, effects, notes } = tablesOf(diff, printable);
  const aligned = (rows: Table): string =>
    rows
      .map((row) =>
        row
          .map((cell, column) => cell.padEnd(Math.max(...rows.map((other) => other[column].length))))
          .join("   ")
          .trimEnd(),
      )
      .join("\n");
  return `${[aligned(settings), aligned(effects), ...notes, faultsOf(diff)].filter(Boolean).join("\n\n")}\n`;
}

/** More backticks than the text has in a row, so that it cannot close its own span or block. */
function fenceFor(text: string, least: number): string {
  return "`".repeat(Math.max(least, ...(text.match(/`+/g) ?? []).map((run) => run.length + 1)));
}

export function diffMarkdown(diff: PlanDiff): string {
  const code = (text: string): string => {
    const [fence, pad] = [fenceFor(text, 1), text.includes("`") ? " " : ""];
    return `${fence}${pad}${printable(text).replaceAll("|", "\\|")}${pad}${fence}`;
  };
  const { settings, effects, notes } = tablesOf(diff, code);
  const table = ([head, ...rows]: Table, rule: string): string =>
    head
      ? [head, head.map((_, column) => (column === 0 ? "---" : rule)), ...rows]
          .map((row) => `| ${row.join(" | ")} |`)
          .join("\n")
      : "";
  const faults = faultsOf(diff);
  const block = faults && `${fenceFor(faults, 3)}\n${faults}\n${fenceFor(faults, 3)}`;
  return `${["### Plan changes", table(settings, "---"), table(effects, "--:"), ...notes, block].filter(Boolean).join("\n\n")}\n`;
}
