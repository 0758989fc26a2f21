import type { Host, TransferOptions } from "../../host/host.js";
import type { DeviceSpec } from "../../host/profile.js";
import type { Transport } from "../../host/transport.js";
import type { PlanData } from "../../plan/schema.js";
import type { Candidate } from "../../validate/chain.js";
import { companyOf, transportsFor } from "../ranks/world.js";
import { GraphSeat } from "./graph-seat.js";

/** The data ranks of a graph that are in this process. */
export class Replicas {
  readonly spec: DeviceSpec;
  readonly seats: GraphSeat[] = [];
  /** Whether the other ranks are in other processes, each of which makes the same calls. */
  readonly isLaunched: boolean;
  readonly transports: readonly Transport[];
  /** The one that has been idle longest is first. */
  readonly #idle: GraphSeat[] = [];

  private constructor(spec: DeviceSpec, transports: readonly Transport[]) {
    this.spec = spec;
    this.transports = transports;
    this.isLaunched = transports.length < transports[0].size;
  }

  /** `fill` gives a seat its params. */
  static async load(
    host: Host,
    plan: PlanData,
    { spec, path, ranks }: Candidate,
    { onNotice }: TransferOptions,
    fill: (seat: GraphSeat) => Promise<void>,
  ): Promise<Replicas> {
    const replicas = new Replicas(spec, transportsFor(host, ranks));
    try {
      for (const [index, fit] of ranks.entries()) {
        const peers = { transport: replicas.transports[index], first: 0 };
        const seat = await GraphSeat.load(host, plan, { ...fit, path }, peers, {
          onNotice,
          company: companyOf(host, ranks, fit),
        });
        replicas.seats.push(seat);
        replicas.#idle.push(seat);
        await fill(seat);
      }
      return replicas;
    } catch (error) {
      await replicas.dispose();
      throw error;
    }
  }

  /** There must be an idle one. */
  async onOne<T>(work: (seat: GraphSeat) => Promise<T>): Promise<T> {
    const seat = this.#idle.shift() as GraphSeat;
    return work(seat).finally(() => this.#idle.push(seat));
  }

  /** For work in which they wait for each other, and that gives them all one result. */
  async onAll<T>(work: (seat: GraphSeat) => Promise<T>): Promise<T> {
    const [transport] = this.transports;
    const outcomes = this.seats.map((seat) =>
      work(seat).catch((error: unknown) => {
        if (transport.size > 1) transport.fail(error);
        throw error;
      }),
    );
    await Promise.allSettled(outcomes);
    return (await Promise.all(outcomes))[0];
  }

  async dispose(): Promise<void> {
    for (const seat of this.seats) await seat.dispose();
  }
}
