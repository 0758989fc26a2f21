import { GraphBuilder } from "../graph/builder.js";
import { affineFormat } from "../graph/format.js";
import { messageOf } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { type LinearGeometry, PATH_FEATURES, PHASES, type Phase, pathsOf, withPaths } from "../host/profile.js";
import { CompilePipeline } from "../planner/pipeline.js";
import { targetOf } from "../planner/target.js";
import type { Device } from "./device.js";
import { Executor } from "./executor.js";
import { isDeviceFault } from "./fallback.js";
import { relativeError } from "./measure.js";
import { WeightStore } from "./weights/store.js";

/** Deep enough for every thread of the widest team, and of sizes that fill no tile. */
const [ROWS, WIDTH, DEPTH] = [3, 21, 8192];
/** The operands are exact on every path, so only the order of the sums can differ. */
const TOLERANCE = 1e-4;

const scrambled = (index: number): number => Math.imul(index + 1, 0x9e3779b1) >>> 24;

/** A power of two from 1 down to 1/16. Neighbours always differ, so a kernel that takes another's scale is found out. */
const scaleOf = (block: number): number => 2 ** -((3 * block) % 5);

/** Each run of 16 activations has its greatest level, and each group of weights its least and greatest code, so quantizing changes nothing. */
function operands(): { x: Float32Array; w: Float32Array } {
  return {
    x: new Float32Array(ROWS * DEPTH).map(
      (_, at) => (scaleOf(at >> 4) * (at % 16 === 0 ? 127 : (scrambled(3 * at) % 255) - 127)) / 128,
    ),
    w: new Float32Array(WIDTH * DEPTH).map(
      (_, at) => (scaleOf(at >> 5) * ((at % 32 < 2 ? 15 * (at % 2) : scrambled(at) & 15) - 8)) / 16,
    ),
  };
}

/** Whether a WebGPU device multiplies rightly under this geometry, by the very kernel that a model would run. */
export async function multipliesRightly(
  host: Host,
  device: Device,
  phase: Phase,
  linear: LinearGeometry,
): Promise<boolean> {
  const target = targetOf(device.profile);
  const own = { ...target.geometries[phase], linear };
  const pipeline = new CompilePipeline({ ...target, geometries: { ...target.geometries, [phase]: own } });
  const graph = new GraphBuilder();
  graph.output(
    "y",
    graph.apply("linear", [graph.input("x", [ROWS, DEPTH]), graph.param("w", [WIDTH, DEPTH], affineFormat(4, 32))]),
  );
  const program = pipeline.specializeLir(pipeline.compileMir({ stage: "mir", graph: graph.toJSON() }), { phase });
  const { x, w } = operands();
  const store = await WeightStore.allocate(host, device, program);
  const executor = await Executor.create(device, program, store);
  await store.load(new Map([["w", w]]));
  const { y } = await executor.run(program.variants[0], { inputs: { x } });
  executor.dispose();
  store.dispose();
  const expected = new Float64Array(ROWS * WIDTH).map((_, at) => {
    const [row, column] = [Math.floor(at / WIDTH) * DEPTH, (at % WIDTH) * DEPTH];
    let sum = 0;
    for (let k = 0; k < DEPTH; k++) sum += x[row + k] * w[column + k];
    return sum;
  });
  return relativeError(y.data, expected) <= TOLERANCE;
}

/** The first feature that the device's geometries use, and that its driver gets wrong. After that, the device is not to be used. */
export async function faultyFeature(
  host: Host,
  device: Device,
): Promise<{ feature: string; reason: string } | undefined> {
  const { geometries } = targetOf(device.profile);
  for (const phase of PHASES) {
    for (const path of pathsOf(geometries[phase].linear)) {
      const feature = PATH_FEATURES[path];
      if (!device.profile.features.includes(feature)) continue;
      try {
        const alone = withPaths(geometries[phase].linear, (other) => other === path);
        if (!(await multipliesRightly(host, device, phase, alone)))
          return { feature, reason: "it gave a wrong result" };
      } catch (error) {
        if (!isDeviceFault(error)) throw error;
        return { feature, reason: messageOf(error) };
      }
    }
  }
  return undefined;
}
