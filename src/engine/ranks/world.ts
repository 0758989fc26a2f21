import { canonicalJson, digestText } from "../../host/digest.js";
import { PlanrunError } from "../../host/errors.js";
import type { Host, TransferOptions } from "../../host/host.js";
import { sum } from "../../host/numbers.js";
import { localTransports, type Transport } from "../../host/transport.js";
import { digestsOf } from "../../models/lock.js";
import { fileNamesOf, type ModelSource } from "../../models/model.js";
import type { RankFit } from "../../validate/ranks.js";
import type { DeviceOptions } from "../loading/device-pool.js";

/** The launcher's transport, if this process is one of several ranks. */
export function launchedTransport(host: Host): Transport | undefined {
  const launcher = host.launcher?.();
  return launcher && launcher.size > 1 ? launcher.connect() : undefined;
}

/** One for each of this process's ranks. */
export function transportsFor(host: Host, ranks: readonly RankFit[]): Transport[] {
  const launched = launchedTransport(host);
  return launched ? [launched] : localTransports(ranks.length);
}

/** The cpu ranks of one process run at once if there are cores for that. Otherwise they take turns on the calling thread. */
export function threadRoleOf(host: Host, ranks: readonly RankFit[], own: RankFit): DeviceOptions["threadRole"] {
  const onCpu = ranks.filter(({ spec }) => spec.backend === "cpu");
  const threads = sum(onCpu.map(({ profile }) => profile?.threads ?? 1));
  if (onCpu.length < 2 || threads > host.cpu.usableCores() || !host.cpu.sharedMemory) return undefined;
  return own === onCpu[0] ? "leads" : "aside";
}

/** The digests of all the files, which it first makes local. */
export async function identityOf(
  sources: readonly (ModelSource | undefined)[],
  options: TransferOptions,
): Promise<unknown> {
  const digests = [];
  for (const source of sources.filter((own) => own !== undefined)) {
    await source.files.fetch(
      source.weightFiles.map(({ name }) => name),
      options,
    );
    digests.push(await digestsOf(source.files, fileNamesOf(source)));
  }
  return digests;
}

/** Every rank calls this with what it believes, by name, and every rank throws if two differ. */
export async function agree(transport: Transport, beliefs: Readonly<Record<string, unknown>>): Promise<void> {
  const own = Object.entries(beliefs).map(([name, value]) => [name, digestText(canonicalJson([value]))]);
  const ranks = Array.from({ length: transport.size }, (_, rank) => rank);
  for (const rank of ranks) transport.send(rank, "agree", own);
  const all = (await Promise.all(ranks.map((rank) => transport.receive(rank, "agree")))) as string[][][];
  for (const [index, belief] of all[0].entries()) {
    const odd = all.findIndex((other) => String(other[index]) !== String(belief));
    if (odd >= 0) throw new PlanrunError("ranks_disagree", `ranks 0 and ${odd} differ in their ${belief[0]}`);
  }
}
