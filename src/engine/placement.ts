import { type ErrorCode, PlanrunError } from "../host/errors.js";
import type { Host, TransferOptions } from "../host/host.js";
import { deviceName } from "../host/profile.js";
import type { Model } from "../models/model.js";
import { PlanError } from "../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { type Candidate, candidates, chooseDevice, reasonOf } from "../validate/chain.js";
import { localMachine } from "../validate/stages.js";
import { Device } from "./device.js";
import { Executor } from "./executor.js";
import type { Fallback } from "./generation/reply.js";
import { WeightStore } from "./weight-store.js";

export interface OpenOptions extends TransferOptions {
  /** Called for each device of the plan's chain that is passed over. */
  readonly onFallback?: (fallback: Fallback) => void;
}

/** A model, loaded on one device. */
export interface Placement {
  readonly device: Device;
  readonly executor: Executor;
  readonly fallbacks: readonly Fallback[];
}

/** The failures that are one device's own, which the next device may not have. */
const DEVICE_FAULTS: readonly ErrorCode[] = [
  "device_unavailable",
  "device_lost",
  "device_error",
  "out_of_memory",
  "compile_failed",
];

async function load(
  host: Host,
  plan: ExecutionPlan,
  model: Model,
  { profile, program }: Required<Candidate>,
  options: TransferOptions,
) {
  const device = await Device.open(host, profile, plan.requiredDeviceCapabilities.features);
  try {
    const store = await WeightStore.allocate(host, device, program);
    const executor = await Executor.create(device, program, store);
    await model.files.fetch(model.weightFiles, options);
    await store.load(model.params, options);
    return { device, executor };
  } catch (error) {
    await device.dispose();
    throw error;
  }
}

/** Loads a model on the first device of the plan's chain that this machine has, that can hold it, and that works. */
export async function place(host: Host, plan: ExecutionPlan, model: Model, options: OpenOptions): Promise<Placement> {
  const { data, source } = internalsOf(plan);
  const fallbacks: Fallback[] = [];
  const refused: Candidate[] = [];
  let failure: PlanrunError | undefined;
  for (const candidate of candidates(data, await localMachine(host, plan), model.graph)) {
    options.signal?.throwIfAborted();
    if (fallbacks.length > 0) options.onFallback?.(fallbacks[fallbacks.length - 1]);
    if (candidate.findings.length > 0) {
      refused.push(candidate);
      fallbacks.push({ ...candidate.spec, reason: reasonOf(candidate) });
      continue;
    }
    try {
      return { ...(await load(host, plan, model, candidate as Required<Candidate>, options)), fallbacks };
    } catch (error) {
      if (!(error instanceof PlanrunError && DEVICE_FAULTS.includes(error.code))) throw error;
      failure = error;
      fallbacks.push({ ...candidate.spec, reason: error.message });
    }
  }
  if (!failure) throw new PlanError(chooseDevice(refused, false).findings.map(source.locate));
  if (fallbacks.length === 1) throw failure;
  const attempts = fallbacks.map((fallback) => `\n  ${deviceName(fallback)}: ${fallback.reason}`).join("");
  throw new PlanrunError(failure.code, `no device of the plan could load the model:${attempts}`, { cause: failure });
}
