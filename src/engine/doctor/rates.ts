import { type Format, formatName, storedBytes } from "../../graph/format.js";
import type { Phase } from "../../host/geometry.js";
import type { Host } from "../../host/host.js";
import type { Rates } from "../../host/profile.js";
import { madeUpWeight } from "../checks/operands.js";
import { withJob } from "../checks/run-graph.js";
import type { Device } from "../devices/device.js";
import { timeTrial } from "../measure.js";
import { type Ceilings, measureCeilings } from "../tuning/ceilings.js";
import { type Case, ggufFormat, JobBuilder } from "./cases.js";

/** How fast a device runs the real kernels, with no model at hand. Times are by the host's clock, so they include all that a step costs. */

const FORMATS = ["Q4_K", "Q6_K", "Q8_0", "BF16"].map(ggufFormat);
const RUNS = 5;
const CHAIN = 128;

/** A GPU needs larger matrices to be filled, and more bytes to outgrow its cache. */
const SIZES = {
  gpu: { side: 6144, bytes: 256 * 2 ** 20, rows: 256 },
  other: { side: 1536, bytes: 48 * 2 ** 20, rows: 16 },
};

function secondsOf(host: Host, device: Device, phase: Phase, build: Case["build"]): Promise<number> {
  return withJob(host, device, JobBuilder.jobOf({ phase, build }), async (run) => {
    return (await timeTrial(device.profile, RUNS, async () => [(await run()).y.data])).seconds;
  });
}

/** The time of a step of one dispatch, and what each further dispatch adds. */
async function fixedCosts(host: Host, device: Device): Promise<Pick<Rates, "step_seconds" | "dispatch_seconds">> {
  const chainOf = (length: number) =>
    secondsOf(host, device, "decode", (job) => {
      const weight = job.weight("f32", 32, 32, madeUpWeight("f32", 32, 32, 0.5));
      return Array.from({ length }).reduce(
        (x: ReturnType<Case["build"]>) => job.graph.apply("linear", [x, weight]),
        job.values([1, 32]),
      );
    });
  const [one, many] = [await chainOf(1), await chainOf(1 + CHAIN)];
  return { step_seconds: one, dispatch_seconds: Math.max(0, many - one) / CHAIN };
}

/** Times a chain of square matrices, of which each waits for the one before, as a model's do. */
async function linearRates(
  host: Host,
  device: Device,
  format: Format,
  stepSeconds: number,
): Promise<Rates["linear"][string]> {
  const { side, bytes, rows } = SIZES[device.profile.device.startsWith("gpu:") ? "gpu" : "other"];
  const each = storedBytes({ format, rows: side, columns: side });
  const count = Math.ceil(bytes / each);
  const data = madeUpWeight(format, side, side, 4 / Math.sqrt(side));
  const timed = async (phase: Phase, own: number): Promise<number> => {
    const seconds = await secondsOf(host, device, phase, (job) => {
      const { graph } = job;
      // One row goes in and one comes out, so that transfers take no time.
      let x = graph.add(job.values([1, side]), job.values([own, 1]));
      for (let done = 0; done < count; done++) x = graph.apply("linear", [x, job.weight(format, side, side, data)]);
      return graph.apply("reduce", [x], { kind: "max" });
    });
    return Math.max(seconds - stepSeconds, seconds / 2);
  };
  return {
    decode_bytes_per_second: (count * each) / (await timed("decode", 1)),
    prefill_operations_per_second: (count * rows * side * side) / (await timed("prefill", rows)),
  };
}

export async function measureRates(host: Host, device: Device): Promise<Rates> {
  const ceilings = (await measureCeilings(device)) as Ceilings;
  const costs = await fixedCosts(host, device);
  const linear: Rates["linear"] = {};
  for (const format of FORMATS)
    linear[formatName(format)] = await linearRates(host, device, format, costs.step_seconds);
  // More digits would only be noise.
  const short = JSON.stringify({ ...ceilings, ...costs, linear }, (_, value) =>
    typeof value === "number" ? Number(value.toPrecision(3)) : value,
  );
  return { basis: "measured", ...JSON.parse(short) };
}
