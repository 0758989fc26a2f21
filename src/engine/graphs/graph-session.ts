import type { DimValues } from "../../graph/dim.js";
import { type ParamData, readParam, type TensorArray, type TensorValue } from "../../graph/param.js";
import { PlanrunError } from "../../host/errors.js";
import type { Host } from "../../host/host.js";
import { demandKeys } from "../../host/options.js";
import type { DeviceSpec } from "../../host/profile.js";
import { quote } from "../../host/text.js";
import type { Model } from "../../models/model.js";
import { saveCheckpoint } from "../../models/save.js";
import { tensorFileBytes } from "../../models/tensor-file.js";
import { type Finding, PlanError } from "../../plan/diagnostic.js";
import { type ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import type { GraphJob, Role } from "../../planner/plan-graph.js";
import type { Program } from "../../planner/program.js";
import { GRADIENT_NORM, optimizerOf, SETTINGS, settingsAt, UPDATED } from "../../planner/training/optimizer.js";
import type { Machine } from "../../validate/machine.js";
import { checkBudgets } from "../../validate/model.js";
import type { Fallback } from "../fallback.js";
import type { Placement } from "../placement.js";
import { Queue } from "../queue.js";
import type { Outputs } from "./graph-devices.js";
import type { GraphSeat } from "./graph-seat.js";
import { demandParams, Signature, type Tensors } from "./signature.js";

export interface StepResult {
  /** Before the update. */
  readonly loss: number;
  /** Before clipping. */
  readonly gradientNorm: number;
  /** False if a gradient was NaN or infinite. The params and the optimizer's state are then as they were. */
  readonly updated: boolean;
  /** Every output of the graph that is one number. */
  readonly metrics: Readonly<Record<string, number>>;
}

/** A tensor graph under a plan. Calls run one at a time, in the order that they were made. */
export interface GraphSession {
  readonly device: DeviceSpec;
  readonly fallbacks: readonly Fallback[];
  readonly stats: {
    readonly device_peak_bytes: number;
    readonly device_weight_peak_bytes: number;
    readonly dispatches: number;
  };
  /** Copies the values. */
  setParam(name: string, data: TensorArray): void;
  getParam(name: string): Promise<TensorValue>;
  /** The inputs' data must not change until the promise settles. */
  run(inputs: Tensors): Promise<Outputs>;
  /** Changes no param. */
  gradients(inputs: Tensors): Promise<{ loss: number; gradients: Outputs }>;
  /** Forward, backward and the optimizer's update, in one submission. `learningRate` is for this step. */
  trainStep(inputs: Tensors, options?: { readonly learningRate?: number }): Promise<StepResult>;
  /** A graph's params as a safetensors file, or a language model as a folder that transformers loads. */
  save(path: string): Promise<void>;
  dispose(): Promise<void>;
}

export interface GraphSetup {
  readonly host: Host;
  readonly plan: ExecutionPlan;
  readonly machine: Machine;
  readonly job: GraphJob;
  /** The language model that the graph was lowered from. */
  readonly model?: Model;
}

function refuse(message: string, hint?: string): never {
  throw new PlanrunError("input_invalid", message, { hint });
}

export class HostedGraphSession implements GraphSession {
  readonly signature: Signature;
  readonly #setup: GraphSetup;
  readonly #placement: Placement<GraphSeat>;
  readonly #queue = new Queue();
  /** Replaced whole by each change, so that a call in the queue keeps the params that it was made with. */
  #params: ReadonlyMap<string, ParamData>;
  #steps = 0;
  #disposal: Promise<void> | undefined;

  constructor(setup: GraphSetup, placement: Placement<GraphSeat>, params: ReadonlyMap<string, ParamData>) {
    this.signature = new Signature(setup.job.graph);
    this.#setup = setup;
    this.#placement = placement;
    this.#params = params;
  }

  get device(): DeviceSpec {
    return this.#placement.seat.spec;
  }

  get fallbacks(): readonly Fallback[] {
    return this.#placement.fallbacks;
  }

  get stats(): GraphSession["stats"] {
    const { peakBytes, peakWeightBytes, dispatches } = this.#placement.seat.device.counters;
    return { device_peak_bytes: peakBytes, device_weight_peak_bytes: peakWeightBytes, dispatches };
  }

  setParam(name: string, data: TensorArray): void {
    this.#params = new Map(this.#params).set(name, this.signature.checkParam(name, data).slice());
  }

  async getParam(name: string): Promise<TensorValue> {
    const shape = this.signature.paramShape(name);
    return { shape, data: await this.#inTurn((params) => this.#valuesOf(name, params)) };
  }

  run(inputs: Tensors): Promise<Outputs> {
    return this.#inTurn((params) => this.#execute("forward", inputs, params));
  }

  async gradients(inputs: Tensors): Promise<{ loss: number; gradients: Outputs }> {
    const { loss, gradients } = this.#placement.seat.planner.templates;
    if (!loss || !gradients) refuse("this session was not opened for training", "open it with { training: {} }");
    const outputs = await this.#inTurn((params) => this.#execute("backward", inputs, params));
    return {
      loss: outputs[loss].data[0],
      gradients: Object.fromEntries(Object.entries(gradients).map(([name, output]) => [name, outputs[output]])),
    };
  }

  async trainStep(inputs: Tensors, options: { readonly learningRate?: number } = {}): Promise<StepResult> {
    demandKeys("trainStep", options, ["learningRate"]);
    const given =
      this.#setup.job.training?.optimizer ??
      refuse("this session has no optimizer", "open it with { training: { optimizer } }");
    const optimizer = optimizerOf({ ...given, learningRate: options.learningRate ?? given.learningRate });
    return this.#inTurn(async (params) => {
      const settings = settingsAt(optimizer, this.#steps + 1, optimizer.learningRate);
      const outputs = await this.#execute("step", inputs, params, { [SETTINGS]: settings });
      const {
        [GRADIENT_NORM]: gradientNorm,
        [UPDATED]: updated,
        ...metrics
      } = Object.fromEntries(Object.entries(outputs).map(([name, { data }]) => [name, data[0]]));
      this.#steps += updated;
      return {
        loss: metrics[this.#placement.seat.planner.templates.loss as string],
        gradientNorm,
        updated: updated === 1,
        metrics,
      };
    });
  }

  save(path: string): Promise<void> {
    const { host, model } = this.#setup;
    return this.#inTurn((params) => {
      const valuesOf = (name: string): Promise<TensorArray> => this.#valuesOf(name, params);
      if (model) return saveCheckpoint(host, model, path, valuesOf);
      const tensors = [...this.signature.params].map(([name, { dtype, shape }]) => ({
        name,
        dtype,
        shape: shape as number[],
        values: () => valuesOf(name),
      }));
      return host.saveFile(path, tensorFileBytes(tensors));
    });
  }

  generate(): never {
    return refuse("this session runs a tensor graph", "to generate text, load a language model without `training`");
  }

  dispose(): Promise<void> {
    this.#disposal ??= this.#queue.add(() => this.#placement.dispose());
    return this.#disposal;
  }

  async #inTurn<T>(work: (params: ReadonlyMap<string, ParamData>) => Promise<T>): Promise<T> {
    if (this.#disposal) throw new PlanrunError("disposed", "the session has been disposed");
    const params = this.#params;
    return this.#queue.add(() => work(params));
  }

  async #valuesOf(name: string, params: ReadonlyMap<string, ParamData>): Promise<TensorArray> {
    const { seat } = this.#placement;
    const given = params.get(name) ?? refuse(`the param ${quote(name)} has not been set`);
    if (!Object.hasOwn(seat.planner.templates.gradients ?? {}, name)) return (await readParam(given)).slice();
    await seat.store.sync(params);
    return seat.read(name);
  }

  #bind(inputs: Tensors): { dims: DimValues; arrays: Record<string, TensorArray> } {
    const { plan, model } = this.#setup;
    const bounds = internalsOf(plan).data.limits.dims ?? {};
    const { dims, arrays } = this.signature.bind(inputs, bounds);
    for (const [name, most] of Object.entries(bounds))
      if (dims[name] > most) refuse(`the dim ${quote(name)} is ${dims[name]}, and limits.dims allows ${most}`);
    const size = model?.graph.vocabularySize;
    const stray =
      size &&
      (arrays.tokens.find((token) => token < 0 || token >= size) ?? arrays.targets.find((token) => token >= size));
    if (stray !== undefined) refuse(`the token ${stray} is not among the model's ${size}`);
    return { dims, arrays };
  }

  async #execute(
    role: Role,
    inputs: Tensors,
    params: ReadonlyMap<string, ParamData>,
    more: Record<string, TensorArray> = {},
  ): Promise<Outputs> {
    const { dims, arrays } = this.#bind(inputs);
    const { data, source } = internalsOf(this.#setup.plan);
    for (;;) {
      const { seat } = this.#placement;
      const { planner, device, candidate } = seat;
      const excess = (own: Program): Finding[] =>
        checkBudgets(data, own, device.profile, this.#setup.machine.profile, candidate.path);
      demandParams(planner.overview.slots, params);
      const cached = seat.cached(role, dims);
      const program = cached?.program ?? planner.program(role, dims);
      const findings = cached ? [] : excess(planner.withExtras(program));
      if (findings.length > 0) throw new PlanError(findings.map(source.locate));
      try {
        const executor = cached ?? (await seat.compile(role, program, (own) => excess(own).length === 0));
        await seat.store.sync(params);
        return await executor.run(program.variants[0], { inputs: { ...arrays, ...more } });
      } catch (error) {
        // What was learnt is on that device alone, so another would silently start again.
        if (this.#steps > 0) throw error;
        await this.#placement.recover(error);
      }
    }
  }
}
