import type { DeviceProfile } from "../../host/profile.js";
import { stepsOf } from "../../planner/program.js";
import type { Placement } from "../placement.js";
import type { Seat } from "../seat.js";
import type { TierStats } from "../weights/mover.js";
import type { GenerationResult, GenerationStats, ReplySink } from "./reply.js";
import type { Choice } from "./sequence.js";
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

/** What a run record needs, beyond the result. */
export interface Trace {
  readonly choices: readonly Choice[];
  readonly devices: readonly { readonly profile: DeviceProfile; readonly position: number }[];
  readonly decodedSpans: readonly (readonly [number, number])[];
  readonly timings: Readonly<Record<string, number>>;
}

/** The work of one phase that was finished. */
class Meter {
  tokens = 0;
  milliseconds = 0;
  dispatches = 0;
  steps = 0;

  async measure<T>({ device, sequence }: Seat, tokens: number, work: () => Promise<T>): Promise<T> {
    const [started, dispatches, steps] = [performance.now(), device.counters.dispatches, sequence.steps];
    const result = await work();
    this.tokens += tokens;
    this.milliseconds += performance.now() - started;
    this.dispatches += device.counters.dispatches - dispatches;
    this.steps += sequence.steps - steps;
    return result;
  }

  get tokensPerSecond(): number {
    return this.tokens === 0 ? 0 : (1000 * this.tokens) / this.milliseconds;
  }
}

/** Gets a job's tokens from whichever device works. */
class Decoder {
  readonly tokens: number[] = [];
  readonly prefill = new Meter();
  readonly decode = new Meter();
  readonly choices: Choice[] = [];
  readonly devices: Trace["devices"][number][] = [];
  decodedSpans: Trace["decodedSpans"] = [];
  cachedTokens = 0;
  readonly #placement: Placement<Seat>;
  readonly #job: Job;
  /** The device whose state holds all but the last of the tokens so far. */
  #current: Seat | undefined;

  constructor(placement: Placement<Seat>, job: Job) {
    this.#placement = placement;
    this.#job = job;
  }

  /** After a fault, the next device prefills the prompt and the tokens so far. A draw depends only on its position. */
  async next(): Promise<Choice> {
    for (;;) {
      const { seat } = this.#placement;
      try {
        const choice = seat === this.#current ? await this.#decodeOne(seat) : await this.#prefillAll(seat);
        if (seat !== this.#current) this.devices.push({ profile: seat.device.profile, position: this.tokens.length });
        if (!this.#current) this.decodedSpans = seat.sequence.decodedSpans();
        this.choices.push(choice);
        this.#current = seat;
        this.tokens.push(choice.token);
        return choice;
      } catch (error) {
        await seat.sequence.settle();
        this.#job.checkpoint();
        await this.#placement.recover(error, this.tokens.length);
      }
    }
  }

  #decodeOne(seat: Seat): Promise<Choice> {
    const { checkpoint, settings, room } = this.#job;
    const { length } = this.tokens;
    checkpoint();
    return this.decode.measure(seat, 1, () =>
      seat.sequence.decode(this.tokens[length - 1], settings, room - length - 1),
    );
  }

  async #prefillAll(seat: Seat): Promise<Choice> {
    const { prompt, settings, options, checkpoint } = this.#job;
    const { sequence } = seat;
    const all = [...prompt, ...this.tokens];
    const chunk = sequence.stepTokens("prefill");
    this.cachedTokens = sequence.truncateFor(all, options.reuse);
    for (let start = this.cachedTokens; ; start += chunk) {
      checkpoint();
      const tokens = all.slice(start, start + chunk);
      const sampling = start + chunk >= all.length ? settings : undefined;
      const choice = await this.prefill.measure(seat, tokens.length, () =>
        sequence.step("prefill", tokens, sampling, { logits: options.logits, checkpoint }),
      );
      if (choice) return choice;
    }
  }
}

type TierTotals = Pick<GenerationStats, "residency" | "expert_cache">;

function tierStats({ tiers: { layers, experts } }: Seat, earlier: TierTotals = {}): TierTotals {
  const since = (now: TierStats, then: TierStats | undefined): TierStats =>
    Object.fromEntries(
      Object.entries(now).map(([key, value]) => [key, value - (then?.[key as keyof TierStats] ?? 0)]),
    ) as never;
  return {
    ...(layers && { residency: since(layers.stats, earlier.residency) }),
    ...(experts && { expert_cache: since(experts.stats, earlier.expert_cache) }),
  };
}

export async function generate(
  placement: Placement<Seat>,
  job: Job,
  sink: ReplySink,
): Promise<[GenerationResult, Trace]> {
  const { settings, text: stream } = job;
  const decoder = new Decoder(placement, job);
  const { tokens, prefill, decode } = decoder;
  const started = { seat: placement.seat, ...tierStats(placement.seat) };
  let firstLogits: Float32Array | undefined;
  let text = "";
  let finish: GenerationResult["finish_reason"] | undefined;
  while (!finish) {
    const { token, logits } = await decoder.next();
    firstLogits ??= logits;
    const isEnd = job.endTokens.has(token);
    let piece = isEnd ? "" : stream.push(token);
    if (isEnd || stream.stopped) finish = "stop";
    else if (tokens.length === job.room) finish = "length";
    else if (sink.cancelled) finish = "cancelled";
    if (finish) piece += stream.finish();
    text += piece;
    sink.emit({ token, text: piece });
  }

  const { spec, device, sequence } = placement.seat;
  await sequence.settle();
  const activations = sequence.activations();
  const { peakBytes, peakWeightBytes } = device.counters;
  const result: GenerationResult = {
    text,
    prompt_tokens: job.prompt,
    tokens,
    finish_reason: finish,
    ...(firstLogits ? { logits: Array.from(firstLogits) } : {}),
    ...(activations ? { activations } : {}),
    ...(settings.temperature > 0 ? { seed: settings.seed } : {}),
    device: spec,
    fallbacks: [...placement.fallbacks],
    stats: {
      prefill_tokens_per_second: prefill.tokensPerSecond,
      decode_tokens_per_second: decode.tokensPerSecond,
      dispatches_per_token:
        decode.tokens > 0 ? decode.dispatches / decode.steps : stepsOf(sequence.variant("decode")).length,
      cached_prompt_tokens: decoder.cachedTokens,
      device_peak_bytes: peakBytes,
      device_weight_peak_bytes: peakWeightBytes,
      ...tierStats(placement.seat, placement.seat === started.seat ? started : {}),
      ranks: [{ rank: 0, device_weight_peak_bytes: peakWeightBytes }],
    },
  };
  const { choices, devices, decodedSpans } = decoder;
  return [
    result,
    {
      choices,
      devices,
      decodedSpans,
      timings: { prefill_milliseconds: prefill.milliseconds, decode_milliseconds: decode.milliseconds },
    },
  ];
}
