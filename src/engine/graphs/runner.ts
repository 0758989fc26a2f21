import type { DimValues } from "../../graph/dim.js";
import type { TensorArray } from "../../graph/param.js";
import { canonicalJson } from "../../host/digest.js";
import type { Host } from "../../host/host.js";
import type { DeviceProfile } from "../../host/profile.js";
import type { Program } from "../../planner/program.js";
import type { Device } from "../device.js";
import { Executor } from "../executor.js";
import { WeightStore } from "../weights/store.js";

/** What makes a runner's Programs, which all have the template's slots. */
export interface ProgramSource {
  readonly profile: DeviceProfile;
  readonly template: Pick<Program, "regions" | "slots">;
  specialize(dims: DimValues): Program;
}

/** One graph on one device: one copy of its params, and an executor for each shape that it has met. */
export class GraphRunner {
  readonly compiler: ProgramSource;
  readonly #device: Device;
  readonly #store: WeightStore;
  readonly #executors = new Map<string, Executor>();

  private constructor(device: Device, compiler: ProgramSource, store: WeightStore) {
    this.#device = device;
    this.compiler = compiler;
    this.#store = store;
  }

  static async create(host: Host, device: Device, compiler: ProgramSource): Promise<GraphRunner> {
    return new GraphRunner(device, compiler, await WeightStore.allocate(host, device, compiler.template));
  }

  /** The shapes that have an executor. */
  get size(): number {
    return this.#executors.size;
  }

  cached(dims: DimValues): Executor | undefined {
    return this.#executors.get(canonicalJson(dims));
  }

  async compile(dims: DimValues, program = this.compiler.specialize(dims)): Promise<Executor> {
    const executor = await Executor.create(this.#device, program, this.#store);
    this.#executors.set(canonicalJson(dims), executor);
    return executor;
  }

  evictOldest(): void {
    const [[key, executor]] = this.#executors;
    executor.dispose();
    this.#executors.delete(key);
  }

  sync(params: ReadonlyMap<string, TensorArray>): Promise<void> {
    return this.#store.sync(params);
  }

  dispose(): void {
    while (this.size > 0) this.evictOldest();
    this.#store.dispose();
  }
}
