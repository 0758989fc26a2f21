import type { Host, TransferOptions } from "../host/host.js";
import type { DeviceProfile, DeviceSpec } from "../host/profile.js";
import type { Model } from "../models/model.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { boundsOf } from "../planner/plan-model.js";
import type { Program } from "../planner/program.js";
import { retentionOf } from "../planner/retention.js";
import type { Candidate } from "../validate/chain.js";
import { Device } from "./device.js";
import { Executor } from "./executor.js";
import { Sequence } from "./generation/sequence.js";
import { WeightStore } from "./weights/store.js";
import { loadWeights, type Tiers } from "./weights/tiers.js";

/** A model on one device. */
export interface Seat {
  readonly spec: DeviceSpec;
  readonly device: Device;
  readonly sequence: Sequence;
  readonly tiers: Tiers;
  /** Runs another Program of the same template over the same weights and state, and then frees it. */
  withProgram<T>(program: Program, use: (sequence: Sequence) => Promise<T>): Promise<T>;
  dispose(): Promise<void>;
}

/** Loads a model on a candidate that passed. Weights are downloaded last, once all else is known to work. */
export async function loadSeat(
  host: Host,
  plan: ExecutionPlan,
  model: Model,
  { spec, profile, program }: Candidate,
  options: TransferOptions,
): Promise<Seat> {
  const { data, base } = internalsOf(plan);
  const { features } = data.required_device_capabilities;
  const device = await Device.open(host, profile as DeviceProfile, { features, onNotice: options.onNotice });
  try {
    const store = await WeightStore.allocate(host, device, program as Program);
    const executor = await Executor.create(device, program as Program, store, {
      lazy: data.compile.mode === "lazy",
      capacity: data.compile.cache_capacity,
    });
    const cache = data.prepared_checkpoint_cache;
    const prepared = cache && { folder: host.disk.resolve(base, cache.directory), maxBytes: cache.max_bytes };
    const tiers = await loadWeights(
      host,
      model,
      program as Program,
      store,
      { maxOpen: data.max_cached_shards, prepared },
      options,
    );
    executor.tiers = tiers;
    const sequenceOf = (runner: Executor): Sequence =>
      new Sequence(runner, 0, retentionOf(model.graph, boundsOf(data, model.graph)));
    const withProgram: Seat["withProgram"] = async (other, use) => {
      const runner = await Executor.create(device, other, store);
      runner.tiers = tiers;
      return use(sequenceOf(runner)).finally(() => runner.dispose());
    };
    const dispose = async (): Promise<void> => {
      await tiers.layers?.stop();
      await device.dispose();
    };
    return { spec, device, sequence: sequenceOf(executor), tiers, withProgram, dispose };
  } catch (error) {
    await device.dispose();
    throw error;
  }
}
