import type { Host, TransferOptions } from "../host/host.js";
import type { ModelSource } from "../models/model.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import type { Program } from "../planner/program.js";
import type { Device } from "./device.js";
import { Executor } from "./executor.js";
import { WeightStore } from "./weights/store.js";
import { loadWeights } from "./weights/tiers.js";

/** A Program on a device, with its weights in their tiers. */
export interface Loaded {
  readonly executor: Executor;
  readonly store: WeightStore;
}

/** Weights are downloaded last, once all else is known to work. `others` are further files that its params come from. */
export async function loadProgram(
  host: Host,
  plan: ExecutionPlan,
  [model, ...others]: readonly ModelSource[],
  program: Program,
  device: Device,
  options: TransferOptions,
): Promise<Loaded> {
  const { data, base } = internalsOf(plan);
  const { compile, prepared_checkpoint_cache: cache, max_cached_shards: maxOpen } = data;
  const store = await WeightStore.allocate(host, device, program);
  const executor = await Executor.create(device, program, store, {
    lazy: compile.mode === "lazy",
    capacity: compile.cache_capacity,
  });
  for (const { files, weightFiles } of [model, ...others])
    await files.fetch(
      weightFiles.map(({ name }) => name),
      options,
    );
  const prepared = cache && {
    folder: host.disk.resolve(base, cache.directory),
    maxBytes: cache.max_bytes,
    sources: [model, ...others],
  };
  executor.tiers = await loadWeights(host, model, program, store, { maxOpen, prepared }, options);
  return { executor, store };
}
