import { PlanrunError } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { deviceName, usableBytes } from "../host/profile.js";
import { formatBytes } from "../host/text.js";
import { batchAxesOf } from "../models/encoder/exported.js";
import { readTextSide } from "../models/encoder/text-side.js";
import type { AnyModel } from "../models/model.js";
import { type DeploymentData, type DeploymentFile, refusedPlan } from "../plan/deployment.js";
import { type Diagnostic, type Finding, fault, faultOf, isError, type Path, PlanError } from "../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf, keepingSource } from "../plan/execution-plan.js";
import { isProfileName } from "../plan/layers.js";
import type { Candidate } from "./chain.js";
import { type Footprint, footprintOf, type Usage, usageOf } from "./footprint.js";
import { givenProfile, type Report, runStages, type Stage, type StageOptions } from "./stages.js";

/** Validates each plan of a deployment as it would be alone, and then that they fit their budget together. */

export interface DeploymentOptions extends StageOptions {
  /** A plan for which nothing names a profile is checked against this machine, and not on an assumed device. */
  readonly defaultsToLocal?: boolean;
}

export interface MemberFit extends Omit<DeploymentData["models"][string], "plan"> {
  readonly name: string;
  /** With the deployment's profile, and for an ONNX encoder, the bounds that it is held to. */
  readonly plan: ExecutionPlan;
  readonly report: Report & { readonly model: AnyModel };
  readonly candidate: Candidate;
  readonly footprint: Footprint;
}

export interface DeploymentReport {
  readonly stages: readonly Stage[];
  readonly diagnostics: readonly Diagnostic[];
  /** Those that passed. */
  readonly members: readonly MemberFit[];
}

export interface Peak {
  readonly bytes: number;
  /** Those that are always loaded, and the one on demand that adds most. */
  readonly members: readonly MemberFit[];
}

/** The least that a deployment needs of one kind of memory, for every model to have its turn. */
export function peakOf(members: readonly MemberFit[], measure: (usage: Usage) => number): Peak {
  const always = members.filter(({ load }) => load === "always");
  return [always, ...members.filter(({ load }) => load !== "always").map((own) => [...always, own])]
    .map((together) => ({ bytes: measure(usageOf(together.map(({ footprint }) => footprint))), members: together }))
    .reduce((most, own) => (own.bytes > most.bytes ? own : most));
}

export interface DevicePeak extends Peak {
  readonly name: string;
  /** What the device has, if a profile says. */
  readonly capacity: number;
}

/** The fullest is first. */
export function devicePeaksOf(members: readonly MemberFit[]): DevicePeak[] {
  const profiles = members.flatMap(({ report }) => report.machine?.profile.devices ?? []);
  return [...usageOf(members.map(({ footprint }) => footprint)).devices.keys()]
    .map((name) => ({
      name,
      ...peakOf(members, ({ devices }) => devices.get(name) ?? 0),
      capacity: Math.min(...profiles.flatMap((own) => (deviceName(own) === name ? (usableBytes(own) ?? []) : []))),
    }))
    .sort((a, b) => b.bytes - a.bytes);
}

export function machineBytesOf(members: readonly MemberFit[]): number {
  return Math.min(...members.flatMap(({ report }) => report.machine?.profile.host_memory_bytes ?? []));
}

function checkTogether({ limits }: DeploymentData, members: readonly MemberFit[]): Finding[] {
  const check = (peak: Peak, what: string, budget: number | undefined, path: Path, whose: string): Finding[] => {
    if (budget === undefined || peak.bytes <= budget) return [];
    const names = peak.members.map(({ name }) => name).join(", ");
    const needed = `${peak.bytes} bytes (${formatBytes(peak.bytes)}) of ${what}`;
    const message = `with ${names} loaded, the deployment needs ${needed}, and ${whose} ${budget} (${formatBytes(budget)})`;
    const canSwap = peak.members.length > 1 && peak.members.some(({ load }) => load === "always");
    return [
      fault(
        "over_budget",
        path,
        message,
        `${canSwap ? "give models load: on_demand, or " : ""}make a plan smaller; planrun explain shows each one's memory`,
      ),
    ];
  };
  const against = (key: keyof typeof limits, peak: Peak, what: string): Finding[] =>
    check(peak, what, limits[key], ["limits", key], `limits.${key} is`);
  return [
    ...devicePeaksOf(members).flatMap((peak) => [
      ...against("device_memory_bytes", peak, `${peak.name}'s memory`),
      ...check(peak, `${peak.name}'s memory`, peak.capacity, ["models"], "the device has"),
    ]),
    ...against(
      "host_memory_bytes",
      peakOf(members, ({ host }) => host),
      "host memory",
    ),
    ...check(
      peakOf(members, ({ machine }) => machine),
      "host memory",
      machineBytesOf(members),
      ["models"],
      "the machine has",
    ),
  ];
}

/** The plan as the deployment's `device_profile` makes it. */
function onProfile(
  { disk }: Host,
  { data: { device_profile: profile }, base }: DeploymentFile,
  plan: ExecutionPlan,
): ExecutionPlan {
  if (profile === undefined) return plan;
  const fromPlan = (): string => disk.relative(disk.resolve(internalsOf(plan).base, "."), disk.resolve(base, profile));
  return keepingSource(plan.withDeviceProfile(isProfileName(disk, base, profile) ? profile : fromPlan()), plan);
}

/** An ONNX encoder's memory depends on the shapes that it has met, unless its dims are bounded. */
async function withBoundedDims(
  plan: ExecutionPlan,
  model: AnyModel,
  locked: boolean | undefined,
): Promise<ExecutionPlan> {
  // With a lock, the tokenizer may not be at hand.
  if (model.kind === "encoder" && !locked) await readTextSide(model);
  if (model.kind === "encoder" && model.fault) throw model.fault;
  if (model.kind !== "graph") return plan;
  const { limits } = plan;
  const axes = batchAxesOf(model, limits.dims, (await readTextSide(model)).settings.maxTokens);
  const bounds = axes.filter(({ dim }) => typeof dim === "string").map(({ dim, most }) => [dim, most]);
  return keepingSource(plan.withLimits({ ...limits, dims: { ...limits.dims, ...Object.fromEntries(bounds) } }), plan);
}

type Fitted = Pick<MemberFit, "plan" | "report" | "candidate" | "footprint">;

/** One plan's stages, and what a deployment asks of it beyond them. */
export async function fitMember(
  host: Host,
  given: ExecutionPlan,
  { defaultsToLocal, ...options }: DeploymentOptions,
): Promise<Pick<Report, "stages" | "diagnostics"> & { fitted?: Fitted }> {
  const profile = options.profile ?? (defaultsToLocal && given.deviceProfile === undefined ? "local" : undefined);
  let [plan, report] = [given, await runStages(host, given, { ...options, profile, model: true })];
  const refuse = (finding: Finding) => ({
    stages: report.stages,
    diagnostics: [
      ...report.diagnostics.filter(({ code }) => code !== finding.code),
      internalsOf(given).source.locate(finding),
    ],
  });
  const { model } = report;
  if (!model || report.diagnostics.some(isError)) return report;
  if (given.devicePolicy?.strategy === "benchmark")
    return refuse(
      fault(
        "unsupported",
        ["device_policy", "strategy"],
        "a deployment's devices must be known before it loads, so they cannot be chosen by measuring",
        "remove it",
      ),
    );
  try {
    plan = await withBoundedDims(given, model, options.locked);
  } catch (error) {
    const found = faultOf(error, ["model"]);
    return refuse(found.code === "model_unsupported" ? { ...found, code: "cannot_embed" } : found);
  }
  if (plan !== given) report = await runStages(host, plan, { ...options, profile, model });
  const candidate = report.choice?.chosen ?? report.assumed;
  if (!candidate?.program || report.diagnostics.some(isError)) return report;
  if (candidate.program.variants.length === 0)
    return refuse(
      fault(
        "unplanned",
        ["model"],
        "the model's memory cannot be known before it runs, which a deployment needs",
        "state limits.dims",
      ),
    );
  const footprint = await footprintOf(internalsOf(plan).data, model, candidate.ranks);
  return { ...report, fitted: { plan, report: { ...report, model }, candidate, footprint } };
}

export async function runDeploymentStages(
  host: Host,
  deployment: DeploymentFile,
  options: DeploymentOptions,
): Promise<DeploymentReport> {
  const { data, base, source, plans } = deployment;
  if (options.model !== undefined && options.model !== true)
    throw new PlanrunError(
      "input_invalid",
      "a deployment's plans name their own models, so none can be given in their place",
    );
  const [stages, diagnostics] = [new Set<Stage>(["structure"]), [...deployment.diagnostics]];
  const members: MemberFit[] = [];
  try {
    const { device_profile: own } = data;
    if (own !== undefined && (options.profile ?? "local") === "local")
      givenProfile(host, isProfileName(host.disk, base, own) ? own : host.disk.resolve(base, own));
  } catch (error) {
    return {
      stages: [...stages],
      diagnostics: [...diagnostics, source.locate(faultOf(error, ["device_profile"]))],
      members,
    };
  }
  const { opened = new Map() } = options;
  for (const [name, plan] of plans) {
    const { fitted, ...report } = await fitMember(host, onProfile(host, deployment, plan), { ...options, opened });
    for (const stage of report.stages) stages.add(stage);
    diagnostics.push(...report.diagnostics, ...(fitted ? [] : [refusedPlan(deployment, name)]));
    if (fitted) members.push({ ...data.models[name], name, ...fitted });
  }
  if (members.length === plans.size) diagnostics.push(...checkTogether(data, members).map(source.locate));
  return { stages: [...stages], diagnostics, members };
}

/** The same, for a caller that can do nothing with a refused deployment. */
export async function demandDeployment(
  host: Host,
  deployment: DeploymentFile,
  options: DeploymentOptions,
): Promise<DeploymentReport> {
  const report = await runDeploymentStages(host, deployment, options);
  if (report.diagnostics.some(isError)) throw new PlanError(report.diagnostics);
  return report;
}
