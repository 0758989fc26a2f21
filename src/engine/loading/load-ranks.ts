import { PlanrunError } from "../../host/errors.js";
import type { Host, TransferOptions } from "../../host/host.js";
import type { Launcher, Transport } from "../../host/transport.js";
import type { Model } from "../../models/model.js";
import { type ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { replicaSize } from "../../planner/sharding/ranks.js";
import type { RankFit } from "../../validate/ranks.js";
import { serve } from "../ranks/member.js";
import { formTeams, type Teams } from "../ranks/team.js";
import { agree, identityOf, launchedTransport, threadRoleOf, transportsFor } from "../ranks/world.js";
import { type LoadedRank, loadRank } from "./loaded-rank.js";

/** A rank may try several devices once it has agreed. The others end with the one model that they then serve. */
const jobs = new WeakMap<Transport, "agreed" | "served">();

async function join(
  host: Host,
  plan: ExecutionPlan,
  model: Model,
  job: Transport,
  options: TransferOptions,
): Promise<void> {
  if (jobs.get(job) === "served")
    throw new PlanrunError("input_invalid", "a job under a launcher loads one model, once");
  if (jobs.has(job)) return;
  await agree(job, { "build of planrun": host.build(), plan: plan.digest() });
  await agree(job, { "model's files": await identityOf([model, model.drafter, model.predictorSource], options) });
  jobs.set(job, "agreed");
}

/** Loads this process's ranks, and gives rank 0 its teams. On a launcher's other ranks it serves, and ends the process. */
export async function loadRanks(
  host: Host,
  plan: ExecutionPlan,
  model: Model,
  ranks: readonly RankFit[],
  options: TransferOptions,
): Promise<Teams & { readonly first: LoadedRank; dispose(): Promise<void> }> {
  const { topology } = internalsOf(plan).data;
  const job = launchedTransport(host);
  if (job) await join(host, plan, model, job, options);
  const transports = transportsFor(host, ranks);
  const loaded: LoadedRank[] = [];
  let serving: Promise<void>[] = [];
  const free = async (): Promise<void> => {
    await Promise.allSettled(serving);
    for (const own of loaded) await own.dispose();
  };
  try {
    for (const [index, fit] of ranks.entries()) {
      const peers = { transport: transports[index], first: fit.rank - (fit.rank % replicaSize(topology)) };
      loaded.push(
        await loadRank(host, plan, model, fit, { ...options, peers, threadRole: threadRoleOf(host, ranks, fit) }),
      );
    }
    if (job) jobs.set(job, "served");
    serving = loaded.map((own, index) => serve(transports[index], own));
    // Rank 0 hears of a failure through the transport.
    for (const own of serving) own.catch(() => {});
    if (ranks[0].rank === 0) {
      const teams = await formTeams(transports[0], topology);
      let disposal: Promise<void> | undefined;
      const dispose = (): Promise<void> => {
        if (!disposal) teams.dismiss();
        disposal ??= free();
        return disposal;
      };
      return { ...teams, first: loaded[0], dispose };
    }
    // The transport has the failure, and ends the process with it.
    await serving[0].catch(() => {});
  } catch (error) {
    await free();
    throw error;
  }
  await free();
  const launcher = host.launcher?.() as Launcher;
  return launcher.retire();
}
