import type { DeviceProfile } from "../../host/profile.js";
import { Speculation } from "../drafting/speculation.js";
import type { Placement } from "../placement.js";
import type { Seat } from "../seat.js";
import type { Job } from "./generate.js";
import type { Choice, Sequence } from "./sequence.js";
import type { Slot } from "./slots.js";

/** The work of one phase that was finished. */
class Meter {
  tokens = 0;
  milliseconds = 0;
  dispatches = 0;
  steps = 0;

  async measure<T>({ device }: Seat, sequence: Sequence, work: () => Promise<T>): Promise<T> {
    const [started, dispatches, steps] = [performance.now(), device.counters.dispatches, sequence.steps];
    const result = await work();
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
export class Decoder {
  readonly tokens: number[] = [];
  readonly prefill = new Meter();
  readonly decode = new Meter();
  readonly choices: Choice[] = [];
  readonly devices: { readonly profile: DeviceProfile; readonly position: number }[] = [];
  readonly speculation = new Speculation();
  decodedSpans: readonly (readonly [number, number])[] = [];
  cachedTokens = 0;
  readonly #placement: Placement<Seat>;
  readonly #job: Job;
  #held: { readonly seat: Seat; readonly slot: Slot } | undefined;
  /** Whether the slot's state holds all but the last of the tokens so far. */
  #isCurrent = false;
  /** Choices that a draft's round has made, and that have not been given yet. */
  #verified: Choice[] = [];

  constructor(placement: Placement<Seat>, job: Job) {
    this.#placement = placement;
    this.#job = job;
  }

  /** Where the last token was made. */
  get held(): { readonly seat: Seat; readonly slot: Slot } {
    return this.#held as { seat: Seat; slot: Slot };
  }

  /** After a fault, the next device prefills the prompt and the tokens so far. A draw depends only on its position. */
  async next(): Promise<Choice> {
    for (;;) {
      const { seat } = this.#placement;
      if (seat !== this.#held?.seat) {
        this.#held = { seat, slot: seat.slots.take([...this.#job.prompt, ...this.tokens], this.#job.options) };
        [this.#isCurrent, this.#verified] = [false, []];
      }
      const { slot } = this.#held;
      try {
        const free = this.#isCurrent ? await this.#decodeOne(seat, slot) : await this.#prefillAll(seat, slot);
        const { constraint, prompt, settings } = this.#job;
        const choice = (await constraint?.choose(free, [...prompt, ...this.tokens], settings)) ?? free;
        if (this.devices.length === 0) this.decodedSpans = slot.sequence.decodedSpans();
        if (!this.#isCurrent) this.devices.push({ profile: seat.device.profile, position: this.tokens.length });
        this.#isCurrent = true;
        this.choices.push({ ...choice, logits: undefined });
        this.tokens.push(choice.token);
        return choice;
      } catch (error) {
        await slot.sequence.settle();
        this.#job.checkpoint();
        await this.#placement.recover(error, this.tokens.length, seat);
      }
    }
  }

  async finish(): Promise<void> {
    await this.#held?.slot.sequence.settle();
    this.#held?.seat.slots.giveBack(this.#held.slot);
  }

  get #needsLogits(): boolean {
    return this.#job.constraint !== undefined || this.#job.options.logprobs !== undefined;
  }

  async #decodeOne(seat: Seat, { sequence, drafting }: Slot): Promise<Choice> {
    const { checkpoint, settings, prompt, options, constraint } = this.#job;
    const [last, logits] = [this.tokens[this.tokens.length - 1], this.#needsLogits];
    const room = this.#job.room - this.tokens.length;
    checkpoint();
    if (this.#verified.length === 0) {
      this.#verified = await this.decode.measure(seat, sequence, async () =>
        drafting && options.draft !== false && !constraint
          ? this.speculation.round(sequence, drafting, [...prompt, ...this.tokens], room, settings, {
              checkpoint,
              logits,
            })
          : [
              (await (logits
                ? sequence.step("decode", [last], settings, { logits })
                : sequence.decode(last, settings, room - 1))) as Choice,
            ],
      );
    }
    this.decode.tokens++;
    return this.#verified.shift() as Choice;
  }

  async #prefillAll(seat: Seat, { sequence }: Slot): Promise<Choice> {
    const { prompt, settings, options, checkpoint } = this.#job;
    const all = [...prompt, ...this.tokens];
    const most = sequence.stepTokens("prefill");
    this.cachedTokens = sequence.truncateFor(all, options.reuse);
    for (let start = this.cachedTokens; ; start += most) {
      checkpoint();
      const tokens = all.slice(start, start + most);
      const sampling = start + most >= all.length ? settings : undefined;
      const choice = await this.prefill.measure(seat, sequence, () =>
        sequence.step("prefill", tokens, sampling, { logits: options.logits || this.#needsLogits, checkpoint }),
      );
      this.prefill.tokens += tokens.length;
      if (choice) return choice;
    }
  }
}
