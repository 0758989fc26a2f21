import type { DimValues } from "../../graph/dim.js";
import type { TensorArray } from "../../graph/param.js";
import { canonicalJson } from "../../host/digest.js";
import { PlanrunError } from "../../host/errors.js";
import type { Host } from "../../host/host.js";
import type { Device } from "../device.js";
import { Executor } from "../executor.js";
import { WeightStore } from "../weight-store.js";
import type { GraphCompiler } from "./compiler.js";

/** One graph on one device: one copy of its params, and an executor for each shape that it has met. */
export class GraphRunner {
  readonly compiler: GraphCompiler;
  readonly #device: Device;
  readonly #store: WeightStore;
  readonly #executors = new Map<string, Executor>();
  /** The array that each param on the device came from. */
  readonly #uploaded = new Map<string, TensorArray>();

  private constructor(device: Device, compiler: GraphCompiler, store: WeightStore) {
    this.#device = device;
    this.compiler = compiler;
    this.#store = store;
  }

  static async create(host: Host, device: Device, compiler: GraphCompiler): Promise<GraphRunner> {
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

  /** Throws unless every param that the graph reads is among `params`. */
  static demandParams({ template }: GraphCompiler, params: ReadonlyMap<string, unknown>): void {
    const names = template.slots.flatMap(({ pieces }) => pieces.map(({ leaf }) => leaf.name));
    const unset = [...new Set(names.filter((name) => !params.has(name)))];
    if (unset.length > 0)
      throw new PlanrunError("input_invalid", `these params have not been set: ${unset.join(", ")}`);
  }

  /** Uploads the params that differ from what the device has. Arrays are compared by identity, so they must not change. */
  async sync(params: ReadonlyMap<string, TensorArray>): Promise<void> {
    const stale = new Map([...params].filter(([name, data]) => this.#uploaded.get(name) !== data));
    if (stale.size === 0) return;
    await this.#store.load(stale, { only: new Set(stale.keys()) });
    for (const [name, data] of stale) this.#uploaded.set(name, data);
  }

  dispose(): void {
    while (this.size > 0) this.evictOldest();
    this.#store.dispose();
  }
}
