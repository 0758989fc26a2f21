import { PAGE_TABLE } from "../../graph/blocks/step-graph.js";
import type { Phase } from "../../host/geometry.js";
import { HISTORY } from "../../planner/lower/blocks.js";
import type { Retention } from "../../planner/retention.js";
import type { StateEdit } from "../execution/pass.js";
import { type Page, type PagePool, type Prefix, pathTo, type Snapshot, standsFor } from "./page-pool.js";

/** The cached pages that a sequence can start from. */
export interface Start {
  readonly origin: string;
  readonly pages: readonly Page[];
  /** Where its unpaged state comes from, unless that is in the slot already, or there is none. */
  readonly snapshot?: Snapshot;
  readonly written: number;
  /** How much of the prefix other sequences have run, which is more than `pages` if they left no snapshot there. */
  readonly matched: number;
}

/** What one slot of a Program's state holds: its pages in the pool, and the state that is the slot's alone. */
export class SlotState {
  readonly pool: PagePool;
  readonly #slot: number;
  readonly #retention: Retention;
  #origin = "";
  /** The pages that the slot's own state was last run over. */
  #pages: Page[] = [];
  #holds = true;
  /** The numbers of the positions after `#pages`, whose steps have not finished. */
  #ahead: number[] = [];
  /** The most tokens that have been run since the first. Those beyond the pages have still overwritten state. */
  #written = 0;
  /** For how many positions the slot's rows of the page table and of the history are right. */
  #listed = 0;
  /** It is copied into the slot before the next step. */
  #restored: Snapshot | undefined;

  constructor(pool: PagePool, slot: number, retention: Retention) {
    this.pool = pool;
    this.#slot = slot;
    this.#retention = retention;
  }

  /** Those that it holds, or held last. */
  get pages(): readonly Page[] {
    return this.#pages;
  }

  /** How many of the pool's pages it keeps from others. */
  get heldCount(): number {
    return this.#holds ? this.#pages.length + this.#ahead.length : 0;
  }

  /** How much of a prefix the slot's own state still serves. */
  ownLength(prefix: Prefix): number {
    const other = this.#pages.findIndex((page, position) => page.isEvicted || !standsFor(prefix, page, position));
    const length = other < 0 ? this.#pages.length : other;
    return this.#retention.allows(length, this.#written) ? length : 0;
  }

  findStart(prefix: Prefix): Start {
    const { origin } = prefix;
    const { last, length: matched, snapshot } = this.pool.match(prefix);
    if (this.#retention.isAllPages) return { origin, pages: pathTo(last), written: matched, matched };
    const [own, saved] = [this.ownLength(prefix), pathTo(snapshot?.page)];
    if (snapshot && saved.length > own) return { origin, pages: saved, snapshot, written: snapshot.written, matched };
    return {
      origin,
      pages: this.#pages.slice(0, own),
      snapshot: own > 0 ? this.#restored : undefined,
      written: own > 0 ? this.#written : 0,
      matched,
    };
  }

  /** Takes the start in place of what it has, and says how many of those pages it had run itself. Nothing is erased on the device. */
  begin({ origin, pages, snapshot, written }: Start): number {
    const other = pages.findIndex((page, position) => page !== this.#pages[position]);
    const same = other < 0 ? pages.length : other;
    this.pool.hold(pages);
    this.release();
    if (this.pool.size === undefined) this.pool.evictIdle();
    this.#restored = snapshot && this.pool.use(snapshot);
    [this.#origin, this.#pages, this.#holds, this.#written] = [origin, [...pages], true, written];
    this.#listed = Math.min(this.#listed, same);
    return same;
  }

  /** Lets go of its pages, which stay cached until the pool needs them. */
  release(): void {
    if (this.#holds) this.pool.release(this.#pages);
    this.pool.giveBack(this.#ahead.splice(0));
    this.#holds = false;
    // The slot never got the state of these pages.
    if (this.#restored) this.#pages = [];
    this.#dropRestored();
  }

  /** Forgets its last tokens, of which the state must allow that. */
  keep(length: number): void {
    this.pool.release(this.#pages.splice(length), true);
    this.pool.giveBack(this.#ahead.splice(0));
    this.#listed = Math.min(this.#listed, length);
  }

  /**
   * For a run of `count` rows from `start` on: their pages, and what the device must be told first. The rows count as
   * written from now, since a step that fails may have changed the state.
   */
  prepare(start: number, count: number): { pages: Int32Array; edits: StateEdit[] } {
    const [held, end, slot] = [this.#pages.length, start + count, this.#slot];
    this.#ahead = this.#ahead.concat(this.pool.take(Math.max(0, end - held - this.#ahead.length)));
    this.#written = Math.max(this.#written, end);
    const pages = Int32Array.from(this.#ahead.slice(start - held, end - held));
    const edits: StateEdit[] =
      start === held && this.#restored ? [{ kind: "restore", slot, snapshot: this.#restored.id }] : [];
    if (this.pool.size === undefined) return { pages, edits };
    const write = (state: string, position: number, words: Int32Array): void =>
      void edits.push({ kind: "write", state, firstWord: slot * this.#retention.contextTokens + position, words });
    // Pages that came from other sequences were never listed for this slot.
    if (start === held && this.#listed < held) {
      const adopted = this.#pages.slice(this.#listed);
      write(
        PAGE_TABLE,
        this.#listed,
        Int32Array.from(adopted, ({ id }) => id),
      );
      write(
        HISTORY,
        this.#listed,
        Int32Array.from(adopted, ({ token }) => token),
      );
    }
    write(PAGE_TABLE, start, pages);
    return { pages, edits };
  }

  /** Once a step has run these tokens. Other sequences can share their pages from now on. */
  append(phase: Phase, tokens: readonly number[]): void {
    for (const [index, id] of this.#ahead.splice(0, tokens.length).entries())
      this.#pages.push(
        this.pool.add({ id, token: tokens[index], phase, origin: this.#origin, parent: this.#pages.at(-1) }),
      );
    this.#listed = this.#pages.length;
    this.#dropRestored();
  }

  /** Runs a step, which must end with `append`, and gives it the edit that saves a snapshot after it, if there is one to spare. */
  async saving<T>(step: (edits: StateEdit[]) => Promise<T>): Promise<T> {
    const snapshot = this.pool.claimSnapshot(this.#restored);
    if (!snapshot) return step([]);
    try {
      const result = await step([{ kind: "save", slot: this.#slot, snapshot: snapshot.id }]);
      [snapshot.page, snapshot.written] = [this.#pages.at(-1), this.#written];
      return result;
    } finally {
      snapshot.users--;
    }
  }

  #dropRestored(): void {
    if (this.#restored) this.#restored.users--;
    this.#restored = undefined;
  }
}
