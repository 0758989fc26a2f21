import type { PlanrunError } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { deviceName } from "../host/profile.js";
import type { Model } from "../models/model.js";
import { PlanError } from "../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { contextTokensOf } from "../planner/plan-model.js";
import { type Candidate, candidates, chooseDevice, reasonOf } from "../validate/chain.js";
import { localMachine, type ModelOptions } from "../validate/stages.js";
import { DeviceFallbackError, type Fallback, isDeviceFault } from "./fallback.js";
import { GREEDY } from "./generation/settings.js";
import { compareTrials, syntheticPrompt, type Trial, timeTrial } from "./measure.js";
import { loadSeat, type Seat } from "./seat.js";

export interface OpenOptions extends ModelOptions {
  /** Called for each device of the plan's chain that is passed over at load, or left in mid-generation. */
  readonly onFallback?: (fallback: Fallback) => void;
}

const TRIAL_TOKENS = 4;
/** Measuring means loading, so a device that the cost model puts this far behind the best is not measured. */
const HOPELESS = 30;
/** Wide enough for the cpu backend's quantized activations, and far below what a wrong kernel gives. */
const LOGIT_TOLERANCE = 0.2;

/** Keeps a model on the first device of its plan's chain that works, and moves it on when that one fails. */
export class Placement {
  readonly fallbacks: Fallback[] = [];
  readonly #host: Host;
  readonly #plan: ExecutionPlan;
  readonly #model: Model;
  readonly #options: OpenOptions;
  #chain: Iterator<Candidate> = [].values();
  #seat: Seat | undefined;
  /** Set once the chain is used up. */
  #exhausted: PlanrunError | undefined;

  private constructor(host: Host, plan: ExecutionPlan, model: Model, options: OpenOptions) {
    this.#host = host;
    this.#plan = plan;
    this.#model = model;
    this.#options = options;
  }

  static async open(host: Host, plan: ExecutionPlan, model: Model, options: OpenOptions): Promise<Placement> {
    const { data } = internalsOf(plan);
    const placement = new Placement(host, plan, model, options);
    const chain = candidates(data, await localMachine(host, plan), model.graph);
    placement.#chain =
      data.device_policy?.strategy === "benchmark" && !model.graph.scoring
        ? (await placement.#measured([...chain])).values()
        : chain;
    await placement.#advance(undefined, options.signal);
    return placement;
  }

  /** The device in use, or the last that was. */
  get seat(): Seat {
    return this.#seat as Seat;
  }

  /** Moves to the next device after `error`, or throws if the error is not the device's or there is no other. */
  async recover(error: unknown, position: number): Promise<void> {
    if (this.#exhausted) throw this.#exhausted;
    if (!isDeviceFault(error)) throw error;
    this.fallbacks.push({ ...this.seat.spec, reason: error.message, position });
    await this.seat.device.dispose();
    // The load is not the aborting caller's alone, since every later call needs it too.
    await this.#advance(error, undefined);
  }

  dispose(): Promise<void> {
    return this.seat.device.dispose();
  }

  async #advance(earlier: PlanrunError | undefined, signal: AbortSignal | undefined): Promise<void> {
    const { fallbacks } = this;
    const refused: Candidate[] = [];
    let failure = earlier;
    for (let next = this.#chain.next(); !next.done; next = this.#chain.next()) {
      const candidate = next.value;
      signal?.throwIfAborted();
      if (fallbacks.length > 0) this.#options.onFallback?.(fallbacks[fallbacks.length - 1]);
      if (candidate.findings.length > 0) {
        refused.push(candidate);
        fallbacks.push({ ...candidate.spec, reason: reasonOf(candidate) });
        continue;
      }
      try {
        this.#seat = await this.#load(candidate, signal);
        return;
      } catch (error) {
        if (!isDeviceFault(error)) throw error;
        failure = error;
        fallbacks.push({ ...candidate.spec, reason: error.message });
      }
    }
    if (!failure) throw new PlanError(chooseDevice(refused, false).findings.map(internalsOf(this.#plan).source.locate));
    const isOnlyAttempt = fallbacks.length === 1 || (failure === earlier && refused.length === 0);
    this.#exhausted = isOnlyAttempt ? failure : new DeviceFallbackError([...fallbacks], failure);
    throw this.#exhausted;
  }

  #load(candidate: Candidate, signal: AbortSignal | undefined): Promise<Seat> {
    return loadSeat(this.#host, internalsOf(this.#plan).data, this.#model, candidate, {
      ...this.#options,
      signal,
    });
  }

  /** The chain, with the devices that were placed by estimate put in order of measured decode speed. */
  async #measured(chain: readonly Candidate[]): Promise<Candidate[]> {
    const best = Math.min(...chain.map(({ estimate }) => estimate ?? Number.POSITIVE_INFINITY));
    const contenders = chain.filter(({ estimate }) => estimate !== undefined && estimate <= HOPELESS * best);
    if (contenders.length < 2) return [...chain];
    const trials: Trial[] = [];
    for (const candidate of contenders) {
      try {
        trials.push(await this.#trial(candidate));
      } catch (error) {
        if (!isDeviceFault(error)) throw error;
      }
    }
    const results = compareTrials(trials, LOGIT_TOLERANCE);
    const times = results.map(
      ({ device, seconds, agrees }) =>
        `${deviceName(device)} ${(1000 * seconds).toFixed(1)} ms${agrees ? "" : " (its logits differ)"}`,
    );
    this.#options.onNotice?.(`measured ${times.join(", ")}`);
    const winners = results
      .filter(({ agrees }) => agrees)
      .map(({ device }) => contenders.find(({ spec }) => spec === device) as Candidate);
    const order = [...winners, ...contenders.filter((candidate) => !winners.includes(candidate))];
    return chain.map((candidate) => (contenders.includes(candidate) ? (order.shift() as Candidate) : candidate));
  }

  async #trial(candidate: Candidate): Promise<Trial> {
    const { device, sequence } = await this.#load(candidate, this.#options.signal);
    const { graph } = this.#model;
    const count = Math.min(TRIAL_TOKENS, contextTokensOf(internalsOf(this.#plan).data, graph));
    try {
      return await timeTrial(candidate.spec, 3, async () => {
        const logits: Float32Array[] = [];
        sequence.truncateFor([], "none");
        for (const token of syntheticPrompt(count, graph.vocabularySize)) {
          logits.push((await sequence.step("decode", [token], GREEDY, { logits: true }))?.logits as Float32Array);
        }
        return logits;
      });
    } finally {
      await device.dispose();
    }
  }
}
