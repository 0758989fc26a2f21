import type { Host, TransferOptions } from "../../host/host.js";
import type { DeviceSpec } from "../../host/profile.js";
import type { Transport } from "../../host/transport.js";
import type { PlanData } from "../../plan/schema.js";
import type { Candidate } from "../../validate/chain.js";
import { threadRoleOf, transportsFor } from "../ranks/world.js";
import { LoadedGraph } from "./loaded-graph.js";

/** The data ranks of a graph that are in this process. */
export class Replicas {
  readonly spec: DeviceSpec;
  readonly members: LoadedGraph[] = [];
  /** Whether the other ranks are in other processes, each of which makes the same calls. */
  readonly isLaunched: boolean;
  readonly transports: readonly Transport[];
  /** The one that has been idle longest is first. */
  readonly #idle: LoadedGraph[] = [];

  private constructor(spec: DeviceSpec, transports: readonly Transport[]) {
    this.spec = spec;
    this.transports = transports;
    this.isLaunched = transports.length < transports[0].size;
  }

  /** `fill` gives a loaded graph its params. */
  static async load(
    host: Host,
    plan: PlanData,
    { spec, path, ranks }: Candidate,
    { onNotice }: TransferOptions,
    fill: (loaded: LoadedGraph) => Promise<void>,
  ): Promise<Replicas> {
    const replicas = new Replicas(spec, transportsFor(host, ranks));
    try {
      for (const [index, fit] of ranks.entries()) {
        const peers = { transport: replicas.transports[index], first: 0 };
        const loaded = await LoadedGraph.load(host, plan, { ...fit, path }, peers, {
          onNotice,
          threadRole: threadRoleOf(host, ranks, fit),
        });
        replicas.members.push(loaded);
        replicas.#idle.push(loaded);
        await fill(loaded);
      }
      return replicas;
    } catch (error) {
      await replicas.dispose();
      throw error;
    }
  }

  /** There must be an idle one. */
  async onOne<T>(work: (loaded: LoadedGraph) => Promise<T>): Promise<T> {
    const loaded = this.#idle.shift() as LoadedGraph;
    return work(loaded).finally(() => this.#idle.push(loaded));
  }

  /** For work in which they wait for each other, and that gives them all one result. */
  async onAll<T>(work: (loaded: LoadedGraph) => Promise<T>): Promise<T> {
    const [transport] = this.transports;
    const outcomes = this.members.map((loaded) =>
      work(loaded).catch((error: unknown) => {
        if (transport.size > 1) transport.fail(error);
        throw error;
      }),
    );
    await Promise.allSettled(outcomes);
    return (await Promise.all(outcomes))[0];
  }

  async dispose(): Promise<void> {
    for (const loaded of this.members) await loaded.dispose();
  }
}
