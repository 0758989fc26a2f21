import type { DimValues } from "../../graph/dim.js";
import { decodeValues, type TensorArray } from "../../graph/param.js";
import { canonicalJson } from "../../host/digest.js";
import type { Host } from "../../host/host.js";
import type { DeviceProfile } from "../../host/profile.js";
import type { Path } from "../../plan/diagnostic.js";
import type { PlanData } from "../../plan/schema.js";
import type { GraphPlanner, Role } from "../../planner/plan-graph.js";
import { linkPrograms, type Program, regionBytes } from "../../planner/program.js";
import type { RankFit } from "../../validate/ranks.js";
import { Device, type DeviceOptions } from "../device.js";
import { Executor } from "../executor.js";
import type { Peers } from "../ranks/exchange.js";
import { RegionSet } from "../region-set.js";
import { WeightStore } from "../weights/store.js";

type Placed = RankFit & { readonly path: Path };

/** A graph on one device: one copy of its params, one workspace, and an executor for each role and shape that it has met. */
export class GraphSeat {
  readonly rank: number;
  /** Where the plan names its device. */
  readonly path: Path;
  readonly planner: GraphPlanner;
  readonly device: Device;
  readonly store: WeightStore;
  readonly #peers: Peers;
  readonly #compile: PlanData["compile"];
  readonly #executors = new Map<string, Executor>();
  /** The regions that are allocated, as the Program that would need just those. */
  #held: Program;
  #workspace: RegionSet;

  private constructor(
    plan: PlanData,
    candidate: Placed,
    peers: Peers,
    device: Device,
    store: WeightStore,
    workspace: RegionSet,
  ) {
    this.rank = candidate.rank;
    this.path = candidate.path;
    this.#peers = peers;
    this.planner = candidate.planner as GraphPlanner;
    this.device = device;
    this.store = store;
    this.#compile = plan.compile;
    this.#held = this.planner.overview;
    this.#workspace = workspace;
  }

  static async load(
    host: Host,
    plan: PlanData,
    candidate: Placed,
    peers: Peers,
    options: DeviceOptions,
  ): Promise<GraphSeat> {
    const { overview, roles, bounded } = candidate.planner as GraphPlanner;
    const { features } = plan.required_device_capabilities;
    const device = await Device.open(host, candidate.profile as DeviceProfile, { ...options, features });
    try {
      const store = await WeightStore.allocate(host, device, overview);
      const seat = new GraphSeat(
        plan,
        candidate,
        peers,
        device,
        store,
        await RegionSet.allocate(device, overview.regions, store.regions),
      );
      if (plan.compile.mode !== "lazy")
        for (const [index, role] of roles.entries()) await seat.compile(role, bounded[index], () => true);
      return seat;
    } catch (error) {
      await device.dispose();
      throw error;
    }
  }

  cached(role: Role, dims: DimValues): Executor | undefined {
    return this.#executors.get(canonicalJson([role, dims]));
  }

  /** The workspace grows to serve this Program and the earlier ones, or if that does not fit, this one alone. */
  async compile(role: Role, program: Program, fits: (program: Program) => boolean): Promise<Executor> {
    const joined = linkPrograms([{ ...this.#held, kernels: [], variants: [] }, program]);
    if (regionBytes(joined) > regionBytes(this.#held)) {
      this.#evict(0);
      this.#workspace.dispose();
      this.#held = fits(joined) ? joined : this.planner.withExtras(program);
      this.#workspace = await RegionSet.allocate(this.device, this.#held.regions, this.store.regions);
    }
    this.#evict(this.#compile.cache_capacity - 1);
    const executor = await Executor.create(this.device, program, this.store, {
      workspace: this.#workspace,
      peers: this.#peers,
    });
    this.#executors.set(canonicalJson([role, program.variants[0].dims]), executor);
    return executor;
  }

  /** A param that training may have changed. */
  async read(name: string): Promise<TensorArray> {
    const { overview, extraRegions } = this.planner;
    const slot = overview.slots.find(
      ({ pieces: [{ leaf }] }) => leaf.kind === "param" && leaf.name === name,
    ) as Program["slots"][number];
    return decodeValues(slot.pieces[0], await this.#workspace.read(slot, extraRegions[0]));
  }

  dispose(): Promise<void> {
    return this.device.dispose();
  }

  #evict(kept: number): void {
    for (const [key, executor] of [...this.#executors].slice(0, Math.max(0, this.#executors.size - kept))) {
      executor.dispose();
      this.#executors.delete(key);
    }
  }
}
