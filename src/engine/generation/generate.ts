import { stepsOf } from "../../planner/program.js";
import type { Device } from "../device.js";
import type { GenerationResult, ReplySink } from "./reply.js";
import type { Choice, Sequence } from "./sequence.js";
import type { GenerateOptions, Settings } from "./settings.js";
import type { TextStream } from "./text-stream.js";

export interface Job {
  readonly prompt: readonly number[];
  readonly settings: Settings;
  readonly options: GenerateOptions;
  /** The most new tokens that the settings and the context allow. At least 1. */
  readonly room: number;
  readonly endTokens: ReadonlySet<number>;
  readonly text: TextStream;
  /** Throws if the work should end. It is called before every step. */
  checkpoint(): void;
}

function perSecond(count: number, milliseconds: number): number {
  return count === 0 ? 0 : (1000 * count) / milliseconds;
}

/** Prefills a prompt in chunks, and then decodes a token at a time. */
export async function generate(
  device: Device,
  sequence: Sequence,
  job: Job,
  sink: ReplySink,
): Promise<Omit<GenerationResult, "device" | "fallbacks">> {
  const { prompt, settings, options, text: stream } = job;
  const started = performance.now();
  const cached = sequence.truncateFor(prompt, options.reuse);
  const chunk = sequence.variant("prefill").dims.rows;
  let first: Choice | undefined;
  for (let start = cached; !first; start += chunk) {
    job.checkpoint();
    const isLast = start + chunk >= prompt.length;
    first = await sequence.step(
      "prefill",
      prompt.slice(start, start + chunk),
      isLast ? settings : undefined,
      options.logits,
    );
  }
  const prefilled = performance.now();
  const dispatchesBefore = device.counters.dispatches;

  const tokens: number[] = [];
  let text = "";
  let finish: GenerationResult["finish_reason"] | undefined;
  for (let { token } = first; ; ) {
    tokens.push(token);
    const isEnd = job.endTokens.has(token);
    let piece = isEnd ? "" : stream.push(token);
    if (isEnd || stream.stopped) finish = "stop";
    else if (tokens.length === job.room) finish = "length";
    else if (sink.cancelled) finish = "cancelled";
    if (finish) piece += stream.finish();
    text += piece;
    sink.emit({ token, text: piece });
    if (finish) break;
    job.checkpoint();
    ({ token } = (await sequence.step("decode", [token], settings)) as Choice);
  }

  const steps = tokens.length - 1;
  const { dispatches, peakBytes, peakWeightBytes } = device.counters;
  return {
    text,
    prompt_tokens: prompt,
    tokens,
    finish_reason: finish,
    ...(first.logits ? { logits: Array.from(first.logits) } : {}),
    ...(settings.temperature > 0 ? { seed: settings.seed } : {}),
    stats: {
      prefill_tokens_per_second: perSecond(prompt.length - cached, prefilled - started),
      decode_tokens_per_second: perSecond(steps, performance.now() - prefilled),
      dispatches_per_token:
        steps > 0 ? (dispatches - dispatchesBefore) / steps : stepsOf(sequence.variant("decode")).length,
      cached_prompt_tokens: cached,
      device_peak_bytes: peakBytes,
      device_weight_peak_bytes: peakWeightBytes,
      ranks: [{ rank: 0, device_weight_peak_bytes: peakWeightBytes }],
    },
  };
}
