import type { Block } from "../../graph/blocks/index.js";
import type { HirModule } from "../../graph/blocks/model.js";
import { weightsOf } from "../../graph/blocks/parts.js";
import { formatShape } from "../../graph/dim.js";
import { formatName } from "../../graph/format.js";
import type { GraphData, Node } from "../../graph/node.js";
import type { IfAttrs, WhileAttrs } from "../../graph/ops/control.js";
import { invariant } from "../../host/errors.js";
import type { DeviceProfile } from "../../host/profile.js";
import { formatBytes, printable, quote } from "../../host/text.js";
import { cpuTargetOf } from "../../kernels/cpu/target.js";
import type { Body, Kernel } from "../../kernels/spec/kernel.js";
import { internalsOf } from "../../plan/execution-plan.js";
import { membersOf } from "../../planner/fusion/group.js";
import { loweringOf, pipelineFor } from "../../planner/plan-model.js";
import type { ManifestEntry, Program, Range, Step, Variant } from "../../planner/program.js";
import type { LirTemplate } from "../../planner/schedule/template.js";
import { workloadOf } from "../../validate/stages.js";
import { demandVariants, reportOf, type ValidatedPlan } from "../../validate/validated.js";

/** Each level of the compiler, as lines for people. */

export type Level = "hir" | "mir" | "lir" | "kernels";

const indented = (lines: readonly string[]): string[] => lines.map((line) => `  ${line}`);

function attrsText(attrs: object): string {
  const shown = Object.entries(attrs).filter(
    ([key, value]) => value !== undefined && key !== "body" && key !== "branches",
  );
  return shown.map(([key, value]) => ` ${key}=${typeof value === "string" ? value : quote(value)}`).join("");
}

function blockLines(block: Block): string[] {
  const { name, kind, layer: _, ...rest } = block;
  const settings = Object.entries(rest).filter(
    ([, value]) => typeof value !== "object" || weightsOf(value).length === 0,
  );
  const weights = weightsOf(block).map(
    ({ name: own, shape, axes, format }) =>
      `${own}: ${formatName(format)}[${shape.map((size, axis) => `${axes[axis]} ${size}`).join(", ")}]`,
  );
  return [`${name}: ${kind}${attrsText(Object.fromEntries(settings))}`, ...indented(weights)];
}

function hirLines({ blocks, vocabularySize, contextTokens }: HirModule): string[] {
  return [`vocabulary ${vocabularySize}, context ${contextTokens}`, ...blocks.flatMap(blockLines)];
}

function nodeLines(node: Node, id: number): string[] {
  if (node.op === "leaf") {
    const { kind, name, ...rest } = node.leaf;
    return [
      `%${id}: ${formatName(node.format)}${formatShape(node.shape)} = ${kind} ${quote(name)}${attrsText({ ...rest, recipe: undefined })}`,
    ];
  }
  const parts =
    node.op === "if" ? (node.attrs as IfAttrs).branches : node.op === "while" ? [(node.attrs as WhileAttrs).body] : [];
  const type = parts.length > 0 ? "" : `: ${node.dtype}${formatShape(node.shape)}`;
  return [
    `%${id}${type} = ${node.op}(${node.inputs.map((input) => `%${input}`).join(", ")})${attrsText(node.attrs)}`,
    ...parts.flatMap((part) => indented(["{", ...indented(graphLines(part)), "}"])),
  ];
}

const outputLines = ({ outputs }: GraphData): string[] =>
  outputs.map(({ name, node }) => `output ${quote(name)} = %${node}`);

function graphLines(graph: GraphData): string[] {
  const lines = graph.nodes.flatMap((node, id) => {
    const starts = node.block !== graph.nodes[id - 1]?.block && node.block !== undefined;
    return [
      ...(starts ? [`block ${node.block}`] : []),
      ...(node.block ? indented(nodeLines(node, id)) : nodeLines(node, id)),
    ];
  });
  return [...lines, ...outputLines(graph)];
}

/** A value that no kernel computes, such as a weight, is shown before the first kernel that reads it. */
function mirLines({ graph, groups, rejectedFusions }: LirTemplate): string[] {
  const { nodes } = graph;
  const shown = new Set(groups.flatMap(membersOf));
  const needed = (id: number): string[] => {
    if (shown.has(id)) return [];
    shown.add(id);
    return [...nodes[id].inputs.flatMap(needed), ...nodeLines(nodes[id], id)];
  };
  const kernels = groups.flatMap((group, index) => {
    const members = membersOf(group).sort((a, b) => a - b);
    const { block } = nodes[members[0]];
    return [
      ...members.flatMap((id) => nodes[id].inputs.flatMap(needed)),
      `kernel ${index}${block ? ` in ${block}` : ""}, storing ${group.clusters.map(({ members: [root] }) => `%${root}`).join(", ")}`,
      ...indented(members.flatMap((id) => nodeLines(nodes[id], id))),
    ];
  });
  return [
    ...kernels,
    ...graph.outputs.flatMap(({ node }) => needed(node)),
    ...outputLines(graph),
    ...rejectedFusions.map(({ node, reason }) => `not fused: %${node}, since ${reason}`),
  ];
}

const placeOf = ({ region, offset, bytes }: Range): string => `${region}+${offset}:${bytes}`;

function variantLines(
  { phase, dims, runtimeDims, segments, manifest }: Variant,
  names: ReadonlyMap<string, string>,
): string[] {
  const bounds = Object.entries(dims).map(
    ([name, value]) => `, ${name} ${runtimeDims.includes(name) ? "<=" : "="} ${value}`,
  );
  const entry = (kind: string) => (own: ManifestEntry) =>
    `${kind} ${quote(own.name)}: ${own.dtype}${formatShape(own.shape)} at ${placeOf(own)}`;
  const step = ({ kernel, block, buffers }: Step): string =>
    `${block ? `${block}: ` : ""}${names.get(kernel)} #${kernel.slice(0, 8)} ` +
    `(${buffers.map((buffer) => ("slot" in buffer ? `slot ${buffer.slot}` : placeOf(buffer))).join(", ")})`;
  const host = ({ kind, ...rest }: { kind: string }): string => `host: ${kind}${attrsText(rest)}`;
  return [
    `variant ${phase}${bounds.join("")}`,
    ...indented([
      ...manifest.inputs.map(entry("input")),
      ...segments.flatMap(({ before, steps, after }) => [...before.map(host), ...steps.map(step), ...after.map(host)]),
      ...manifest.outputs.map(entry("output")),
    ]),
  ];
}

function lirLines({ regions, slots, kernels, variants }: Program): string[] {
  const names = new Map(kernels.map(({ key, name }) => [key, name]));
  return [
    "regions",
    ...indented(regions.map(({ id, bytes }) => `${id}: ${bytes} bytes (${formatBytes(bytes)})`)),
    "slots, at region+offset:bytes",
    ...indented(
      slots.map((slot, index) => `${index}: ${placeOf(slot)} ${slot.pieces.map(({ leaf }) => leaf.name).join(", ")}`),
    ),
    ...variants.flatMap((variant) => variantLines(variant, names)),
  ];
}

function bodyLines({ code, operand, index, values }: Body): string[] {
  return [
    ...code.map(
      ({ op, type, args, ...rest }, id) =>
        `v${id}: ${type} = ${op}(${args.map((arg) => `v${arg}`).join(", ")})${attrsText(rest)}`,
    ),
    `store operand ${operand} at v${index}: ${values.map((id) => `v${id}`).join(", ")}`,
  ];
}

/** WGSL, the cpu's vector IR, or for the reference backend, the scalar code that it interprets. */
async function sourceLines(kernel: Kernel, { backend, features, isa }: DeviceProfile): Promise<string[]> {
  if (backend === "webgpu")
    return (await import("../../kernels/wgsl/index.js")).generateWgsl(kernel, features).source.split("\n");
  if (backend === "cpu") {
    const [{ generatePhases }, { printPhases }] = await Promise.all([
      import("../../kernels/cpu/ops/index.js"),
      import("../../kernels/cpu/ir/print.js"),
    ]);
    return printPhases(generatePhases(kernel, cpuTargetOf({ isa, features }))).split("\n");
  }
  return ("body" in kernel ? [kernel] : "sections" in kernel ? kernel.sections : []).flatMap(({ body }) =>
    bodyLines(body),
  );
}

async function kernelLines(kernel: Kernel, device: DeviceProfile): Promise<string[]> {
  const operands = kernel.operands.map(
    ({ format, rows, columns, binding, offset }, index) =>
      `operand ${index}: ${formatName(format)}[${rows}, ${columns}] at binding ${binding}+${offset}`,
  );
  const head = `kernel ${kernel.name} #${kernel.key.slice(0, 8)}: ${kernel.kind}, ${kernel.rows.runtime ? "up to " : ""}${kernel.rows.bound} rows`;
  return [head, ...indented([...operands, ...(await sourceLines(kernel, device))]), ""];
}

export async function levelLines(validated: ValidatedPlan, level: Level): Promise<string[]> {
  const { model, choice } = reportOf(validated);
  const { profile, program, planner } = choice?.chosen ?? {};
  invariant(model && profile && program, "explain needs the model stage");
  const { data } = internalsOf(validated.plan);
  const workload = workloadOf(data, model);
  const hir = workload as HirModule;
  const levels = {
    hir: () => (workload.stage === "hir" ? hirLines(workload) : graphLines(workload.graph)),
    mir: () =>
      mirLines(planner?.templates.forward ?? pipelineFor(data, profile).compileHir(hir, loweringOf(data, hir))),
    lir: () => lirLines(demandVariants(program, workload)),
    kernels: async () =>
      (
        await Promise.all(demandVariants(program, workload).kernels.map((kernel) => kernelLines(kernel, profile)))
      ).flat(),
  };
  return (await levels[level]()).map(printable);
}
