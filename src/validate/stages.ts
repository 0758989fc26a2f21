import { isRefusal, type PlanrunError } from "../host/errors.js";
import type { Host, ModelReference, TransferOptions } from "../host/host.js";
import type { Profile } from "../host/profile.js";
import type { Model } from "../models/model.js";
import { type Diagnostic, type Finding, fault, isError } from "../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { parseProfile, readProfileFile } from "../plan/files.js";
import { deviceChain } from "../plan/structure.js";
import { type Candidate, candidates, chooseDevice } from "./chain.js";
import { misspeltDevice } from "./device.js";
import { type Machine, thisMachine } from "./machine.js";
import { checkModel, checkProgram } from "./model.js";
import { unsupportedSettings } from "./unsupported.js";

export type Stage = "structure" | "device" | "model";

/** A model as a caller names it. `true` is the plan's own. */
export type ModelChoice = string | ModelReference | Model | true;

export interface StageOptions extends TransferOptions {
  /** A profile, its path, or "local". Default: the plan's `device_profile`; without one the device stage is left out. */
  readonly profile?: Profile | string;
  /** Without it the model stage is left out. */
  readonly model?: ModelChoice;
}

export interface Report {
  readonly stages: readonly Stage[];
  readonly diagnostics: readonly Diagnostic[];
  readonly machine?: Machine;
  readonly model?: Model;
  readonly chosen?: Candidate;
  /** Why the model could not be read, if it could not. */
  readonly modelError?: PlanrunError;
}

async function ownProfile(host: Host, plan: ExecutionPlan): Promise<Profile | undefined> {
  const { data, base } = internalsOf(plan);
  return data.device_profile === undefined
    ? undefined
    : readProfileFile(host, host.resolvePath(base, data.device_profile));
}

/** This machine, as far as a plan needs it, with what the plan's `device_profile` adds. */
export async function localMachine(host: Host, plan: ExecutionPlan): Promise<Machine> {
  const wanted = deviceChain(internalsOf(plan).data).map(({ spec }) => spec);
  return thisMachine(host, wanted, await ownProfile(host, plan));
}

async function machineFor(
  host: Host,
  plan: ExecutionPlan,
  choice: StageOptions["profile"],
): Promise<Machine | undefined> {
  if (choice === "local") return localMachine(host, plan);
  if (typeof choice === "string") return { profile: await readProfileFile(host, choice) };
  const profile = choice ? parseProfile(choice, "the profile") : await ownProfile(host, plan);
  return profile && { profile };
}

/** A model that the caller names is found from the working directory, and the plan's own from the plan's folder. */
export async function resolveModel(
  host: Host,
  plan: ExecutionPlan,
  choice: ModelChoice,
  options: TransferOptions,
): Promise<Model | undefined> {
  if (typeof choice === "object" && "graph" in choice) return choice;
  const { data, base } = internalsOf(plan);
  const reference = choice === true ? data.model : choice;
  if (reference === undefined) return undefined;
  const { readModel } = await import("../models/model.js");
  return readModel(host, reference, choice === true ? base : undefined, options);
}

export const NO_MODEL = fault(
  "model_missing",
  [],
  "the plan names no model",
  "add a model key, or give one with --model",
);

/** Runs the stages that the options ask for. Each reports all that it finds; a later one runs only on a sound plan. */
export async function runStages(host: Host, plan: ExecutionPlan, options: StageOptions): Promise<Report> {
  const { data, source } = internalsOf(plan);
  const stages: Stage[] = ["structure"];
  let diagnostics = plan.validateStructure();
  if (diagnostics.some(isError)) return { stages, diagnostics };
  const report = (findings: readonly Finding[], rest: Partial<Report> = {}): Report => ({
    stages,
    diagnostics: [...diagnostics, ...findings.map(source.locate)],
    ...rest,
  });

  let machine: Machine | undefined;
  try {
    machine = await machineFor(host, plan, options.profile);
  } catch (error) {
    if (!isRefusal(error) || error.code === "input_invalid" || (options.profile ?? "local") !== "local") throw error;
    return report([fault(error.code, ["device_profile"], error.message, error.hint)]);
  }
  if (!machine && !options.model) return report([]);

  const firstMustPass = options.profile === undefined;
  const misspelt = deviceChain(data).flatMap((placed) => misspeltDevice(placed, machine));
  let choice = machine && misspelt.length === 0 ? chooseDevice(candidates(data, machine), firstMustPass) : undefined;
  if (machine) stages.push("device");
  const early = [...unsupportedSettings(data), ...misspelt, ...(choice?.findings ?? [])];
  // An error about a backend replaces the structure stage's warning about it.
  if (early.some(({ code }) => code === "unknown_backend"))
    diagnostics = diagnostics.filter(({ code }) => code !== "unknown_backend");
  if (!options.model || early.some(isError)) return report(early, { machine, chosen: choice?.chosen });

  stages.push("model");
  let model: Model | undefined;
  try {
    model = await resolveModel(host, plan, options.model, options);
  } catch (error) {
    if (!isRefusal(error)) throw error;
    return report([...early, fault(error.code, ["model"], error.message, error.hint)], { modelError: error });
  }
  const findings = model ? checkModel(data, model.graph) : [NO_MODEL];
  if (!model || findings.length > 0) return report([...early, ...findings]);
  if (!machine) {
    // With no profile, budgets are checked against the limits that WebGPU guarantees.
    const assumed = {
      ...(data.device.backend === "auto" ? { backend: "webgpu", device: "gpu:0" } : data.device),
      capabilities: {},
      features: [],
      limits: {},
    };
    return report(checkProgram(data, model.graph, assumed, ["device"]).findings, { model });
  }
  choice = chooseDevice(candidates(data, machine, model.graph), firstMustPass);
  return report(choice.findings, { machine, model, chosen: choice.chosen });
}
