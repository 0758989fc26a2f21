import type { Drafting } from "../drafting/speculation.js";
import type { Sequence } from "./sequence.js";
import type { GenerateOptions } from "./settings.js";

/** The state of one reply at a time. */
export interface Slot {
  /** The copy of the model that holds it. */
  readonly replica: number;
  readonly sequence: Sequence;
  readonly drafting?: Drafting;
}

/** A match of less than this share of what a slot holds is not worth losing the rest for, if another slot is idler. */
const WORTHWHILE = 1 / 4;

export class SlotPool {
  readonly size: number;
  /** The one that has been idle longest is first. */
  readonly #free: Slot[];
  /** The `cacheScope` of the call that left each slot's state. */
  readonly #scopes = new Map<Slot, string | undefined>();

  constructor(slots: readonly Slot[]) {
    this.size = slots.length;
    this.#free = [...slots];
  }

  /**
   * The free slot that holds the most of this prompt, or else one of the least busy replica. There must be a free one.
   * What another scope left counts for nothing, and is forgotten: the time that it saved would tell what it was.
   */
  take(prompt: readonly number[], { reuse, cacheScope }: GenerateOptions): Slot {
    const gains = this.#free.map((slot) => {
      const kept = this.#scopes.get(slot) === cacheScope ? slot.sequence.reusable(prompt, reuse) : 0;
      return kept >= WORTHWHILE * slot.sequence.length ? kept : 0;
    });
    const scores = this.#free.map(
      ({ replica }, index) =>
        gains[index] * (this.size + 1) + this.#free.filter((slot) => slot.replica === replica).length,
    );
    const [slot] = this.#free.splice(scores.indexOf(Math.max(...scores)), 1);
    if (this.#scopes.get(slot) !== cacheScope)
      for (const sequence of [slot.sequence, slot.drafting?.drafter.sequence]) sequence?.truncateFor([], "none");
    this.#scopes.set(slot, cacheScope);
    return slot;
  }

  giveBack(slot: Slot): void {
    this.#free.push(slot);
  }
}
