import type { GraphBuilder } from "../../graph/builder.js";
import type { ParamData, TensorArray } from "../../graph/param.js";
import type { Geometries, Phase } from "../../host/geometry.js";
import type { Host } from "../../host/host.js";
import { CompilePipeline } from "../../planner/pipeline.js";
import { targetOf } from "../../planner/target.js";
import type { Device } from "../devices/device.js";
import { Executor } from "../execution/executor.js";
import type { Results } from "../execution/pass.js";
import { WeightStore } from "../weights/store.js";

/** A graph with all that it needs to run, by the very kernels that a model would get. */
export interface Job {
  readonly graph: GraphBuilder;
  readonly phase: Phase;
  readonly inputs: Readonly<Record<string, TensorArray>>;
  readonly params?: Readonly<Record<string, ParamData>>;
  /** Default: the device's own. */
  readonly geometries?: Geometries;
}

/** Loads a job, hands `use` a function that runs it, and frees it. */
export async function withJob<T>(
  host: Host,
  device: Device,
  { graph, phase, inputs, params = {}, geometries }: Job,
  use: (run: () => Promise<Results>) => Promise<T>,
): Promise<T> {
  const pipeline = new CompilePipeline({ ...targetOf(device.profile), ...(geometries && { geometries }) });
  const program = pipeline.specializeLir(pipeline.compileMir({ stage: "mir", graph: graph.toJSON() }), { phase });
  const store = await WeightStore.allocate(host, device, program);
  let executor: Executor | undefined;
  try {
    const own = await Executor.create(device, program, store);
    executor = own;
    await store.load(new Map(Object.entries(params)));
    return await use(() => own.run(program.variants[0], { inputs }));
  } finally {
    executor?.dispose();
    store.dispose();
  }
}

export const runJob = (host: Host, device: Device, job: Job): Promise<Results> =>
  withJob(host, device, job, (run) => run());
