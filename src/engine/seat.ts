import type { Host, TransferOptions } from "../host/host.js";
import type { DeviceProfile, DeviceSpec } from "../host/profile.js";
import type { Model } from "../models/model.js";
import type { PlanData } from "../plan/schema.js";
import { boundsOf } from "../planner/plan-model.js";
import type { Program } from "../planner/program.js";
import { retentionOf } from "../planner/retention.js";
import type { Candidate } from "../validate/chain.js";
import { Device } from "./device.js";
import { Executor } from "./executor.js";
import { Sequence } from "./generation/sequence.js";
import { WeightStore } from "./weight-store.js";

/** A model on one device. */
export interface Seat {
  readonly spec: DeviceSpec;
  readonly device: Device;
  readonly sequence: Sequence;
  /** Runs another Program of the same template over the same weights and state, and then frees it. */
  withProgram<T>(program: Program, use: (sequence: Sequence) => Promise<T>): Promise<T>;
  dispose(): Promise<void>;
}

/** Loads a model on a candidate that passed. Weights are downloaded last, once all else is known to work. */
export async function loadSeat(
  host: Host,
  plan: PlanData,
  model: Model,
  { spec, profile, program }: Candidate,
  options: TransferOptions,
): Promise<Seat> {
  const { features } = plan.required_device_capabilities;
  const device = await Device.open(host, profile as DeviceProfile, { features, onNotice: options.onNotice });
  try {
    const store = await WeightStore.allocate(host, device, program as Program);
    const executor = await Executor.create(device, program as Program, store, {
      lazy: plan.compile.mode === "lazy",
      capacity: plan.compile.cache_capacity,
    });
    await model.files.fetch(
      model.weightFiles.map(({ name }) => name),
      options,
    );
    await store.load(model.params, options);
    const sequenceOf = (runner: Executor): Sequence =>
      new Sequence(runner, 0, retentionOf(model.graph, boundsOf(plan, model.graph)));
    const withProgram: Seat["withProgram"] = async (other, use) => {
      const runner = await Executor.create(device, other, store);
      return use(sequenceOf(runner)).finally(() => runner.dispose());
    };
    return { spec, device, sequence: sequenceOf(executor), withProgram, dispose: () => device.dispose() };
  } catch (error) {
    await device.dispose();
    throw error;
  }
}
