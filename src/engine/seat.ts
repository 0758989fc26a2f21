import type { Host, TransferOptions } from "../host/host.js";
import { sum } from "../host/numbers.js";
import { type DeviceProfile, type DeviceSpec, deviceName } from "../host/profile.js";
import type { Model } from "../models/model.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import type { PlanData } from "../plan/schema.js";
import { boundsOf, drafterBoundsOf, draftTokensOf, looksAhead } from "../planner/bounds.js";
import type { Program } from "../planner/program.js";
import { retentionOf } from "../planner/retention.js";
import type { Candidate } from "../validate/chain.js";
import { Device } from "./device.js";
import { embeddedDrafter, externalDrafter, promptLookup } from "./drafting/drafters.js";
import { Executor } from "./executor.js";
import { Batcher } from "./generation/batcher.js";
import { Sequence } from "./generation/sequence.js";
import { type Slot, SlotPool } from "./generation/slots.js";
import { type Loaded, loadProgram } from "./loaded.js";
import { Queue } from "./queue.js";
import type { Runner } from "./runner.js";
import type { Tiers } from "./weights/tiers.js";

/** A model on one device, with its drafter. */
export interface Seat {
  readonly spec: DeviceSpec;
  readonly device: Device;
  readonly slots: SlotPool;
  /** The first slot's, for a caller that has the seat to itself. */
  readonly sequence: Sequence;
  /** Whether replies share its steps. */
  readonly isShared: boolean;
  readonly tiers: Tiers;
  /** At the allocator. */
  peaks(): { readonly bytes: number; readonly weightBytes: number };
  /** Runs another Program of the same template over the same weights and state, and then frees it. */
  withProgram<T>(program: Program, use: (sequence: Sequence) => Promise<T>): Promise<T>;
  dispose(): Promise<void>;
}

function slotOf(plan: PlanData, { graph }: Model, runner: Runner, drafting: Runner | undefined, slot: number): Slot {
  const bounds = boundsOf(plan, graph);
  const sequence = new Sequence(runner, slot, retentionOf(graph, bounds));
  const maxTokens = draftTokensOf(plan, graph);
  if (maxTokens === 0) return { sequence };
  if (graph.predictor) {
    const own = new Sequence(runner, slot, retentionOf({ ...graph, blocks: graph.predictor.blocks }, bounds), true);
    return { sequence, drafting: { maxTokens, drafter: embeddedDrafter(own, sequence, maxTokens + 1) } };
  }
  if (!graph.drafter || !drafting) return { sequence, drafting: { maxTokens, drafter: promptLookup } };
  const own = drafterBoundsOf(plan, graph);
  const vocabularySize = Math.min(graph.vocabularySize, graph.drafter.vocabularySize);
  const drafter = externalDrafter(
    new Sequence(drafting, slot, retentionOf(graph.drafter, own)),
    own.contextTokens,
    vocabularySize,
  );
  const isAdaptive = "adaptive_lookahead" in plan.drafting && plan.drafting.adaptive_lookahead;
  return {
    sequence,
    drafting: { maxTokens, drafter, lookahead: looksAhead(plan) ? (isAdaptive ? "adaptive" : "always") : undefined },
  };
}

/** Loads a model on a candidate that passed. */
export async function loadSeat(
  host: Host,
  plan: ExecutionPlan,
  model: Model,
  candidate: Candidate,
  options: TransferOptions,
): Promise<Seat> {
  const { data } = internalsOf(plan);
  const { spec, profile, drafterProfile } = candidate;
  const program = candidate.program as Program;
  const { onNotice } = options;
  const device = await Device.open(host, profile as DeviceProfile, {
    features: data.required_device_capabilities.features,
    onNotice,
  });
  const [devices, loaded] = [[device], [] as Loaded[]];
  const dispose = async (): Promise<void> => {
    for (const { executor } of loaded) await executor.tiers.layers?.stop();
    for (const own of devices) await own.dispose();
  };
  try {
    loaded.push(
      await loadProgram(
        host,
        plan,
        model.predictorSource ? [model, model.predictorSource] : [model],
        program,
        device,
        options,
      ),
    );
    if (program.drafter && model.drafter) {
      if (drafterProfile) devices.push(await Device.open(host, drafterProfile, { onNotice }));
      loaded.push(
        await loadProgram(host, plan, [model.drafter], program.drafter, devices[devices.length - 1], options),
      );
    }
  } catch (error) {
    await dispose();
    throw error;
  }

  const { batch } = data.limits;
  const turns = devices.map(() => new Queue());
  const [runner, drafting] = loaded.map(({ executor }, index) =>
    batch > 1 ? new Batcher(host, executor, turns[index] ?? turns[0]) : executor,
  );
  const slots = Array.from({ length: batch }, (_, slot) => slotOf(data, model, runner, drafting, slot));
  const [
    {
      store,
      executor: { tiers },
    },
  ] = loaded;
  const here = devices.filter((own) => deviceName(own.profile) === deviceName(spec)).map(({ counters }) => counters);
  return {
    spec,
    device,
    slots: new SlotPool(slots),
    sequence: slots[0].sequence,
    isShared: batch > 1,
    tiers,
    peaks: () => ({
      bytes: sum(here.map(({ peakBytes }) => peakBytes)),
      weightBytes: sum(here.map(({ peakWeightBytes }) => peakWeightBytes)),
    }),
    async withProgram(other, use) {
      const executor = await Executor.create(device, other, store);
      executor.tiers = tiers;
      return use(slotOf(data, model, executor, undefined, 0).sequence).finally(() => executor.dispose());
    },
    dispose,
  };
}
