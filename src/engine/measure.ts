import type { DeviceSpec } from "../host/profile.js";

/** The most logit error between two right ways to compute a model, of which neither rounds its activations to 8 bits. */
export const LOGIT_TOLERANCE = 1e-2;

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export interface Trial {
  readonly device: DeviceSpec;
  readonly seconds: number;
  readonly outputs: readonly ArrayLike<number>[];
}

/** The median time of `run` on a device, after one run that is not timed. */
export async function timeTrial(
  device: DeviceSpec,
  runs: number,
  run: () => Promise<readonly ArrayLike<number>[]>,
): Promise<Trial> {
  const outputs = await run();
  const times: number[] = [];
  while (times.length < runs) {
    const started = performance.now();
    await run();
    times.push((performance.now() - started) / 1000);
  }
  return { device, seconds: median(times), outputs };
}

export interface Measurement {
  readonly device: DeviceSpec;
  /** The median of the warm runs. */
  readonly seconds: number;
  /** max |difference| / max |value| in the worst output, against the cpu device if it ran, and else the first. */
  readonly error: number;
  /** Whether `error` is within the tolerance. A device that is fast and wrong is never chosen. */
  readonly agrees: boolean;
}

export function relativeError(actual: ArrayLike<number>, expected: ArrayLike<number>): number {
  let [difference, largest] = [0, 0];
  for (let index = 0; index < expected.length; index++) {
    if (!Object.is(actual[index], expected[index]))
      difference = Math.max(difference, Math.abs(actual[index] - expected[index]));
    if (Number.isFinite(expected[index])) largest = Math.max(largest, Math.abs(expected[index]));
  }
  return difference === 0 ? 0 : difference / largest;
}

/** Trials, quickest first, each with how far its outputs are from the others'. */
export function compareTrials(trials: readonly Trial[], tolerance: number): Measurement[] {
  const baseline = trials.find(({ device }) => device.backend === "cpu") ?? trials[0];
  return trials
    .map(({ device, seconds, outputs }) => {
      const error = Math.max(0, ...outputs.map((output, index) => relativeError(output, baseline.outputs[index])));
      return { device, seconds, error, agrees: error <= tolerance };
    })
    .sort((a, b) => a.seconds - b.seconds);
}

/** Token ids spread over the vocabulary, so that no tokenizer is needed. */
export function syntheticPrompt(length: number, vocabularySize: number): number[] {
  return Array.from({ length }, (_, index) => (index * 7919 + 1) % vocabularySize);
}
