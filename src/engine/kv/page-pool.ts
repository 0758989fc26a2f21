import { invariant } from "../../host/errors.js";
import type { Phase } from "../../host/geometry.js";

/**
 * The pages of a KV cache, and the tree of prefixes that they hold. A page is one token, so a shared prefix is shared to its
 * last token, and no page is ever copied or written twice. The path to a page has all that decides its bits.
 */

export interface Page {
  /** Its number on the device. */
  readonly id: number;
  readonly token: number;
  /** Prefill and decode sum in different orders. */
  readonly phase: Phase;
  /** Pages of different origins are never shared: it has the caller's scope, and which RoPE frequencies were used. */
  readonly origin: string;
  readonly parent: Page | undefined;
  readonly children: Page[];
  /** How many sequences have it. With none it is idle: still cached, until its number is needed. */
  holders: number;
  isEvicted: boolean;
}

/** A copy of the state that is not in pages, as it was after the token of `page`. */
export interface Snapshot {
  readonly id: number;
  page: Page | undefined;
  /** How far the sequence had run, which is beyond `page` if it had been taken back. */
  written: number;
  /** Steps that are yet to read or write it. */
  users: number;
}

/** The tokens that a sequence is to hold, and which cached pages may stand for them. */
export interface Prefix {
  readonly origin: string;
  readonly tokens: readonly number[];
  accepts(position: number, phase: Phase): boolean;
}

export function pathTo(last: Page | undefined): Page[] {
  const pages: Page[] = [];
  for (let page = last; page; page = page.parent) pages.push(page);
  return pages.reverse();
}

export const standsFor = ({ origin, tokens, accepts }: Prefix, page: Page, position: number): boolean =>
  page.token === tokens[position] && page.origin === origin && accepts(position, page.phase);

export class PagePool {
  /** Absent if the device has no page table. Its one sequence then keeps position p in place p, and overwrites any other branch. */
  readonly size: number | undefined;
  /** The least recently used is first. */
  readonly #snapshots: Snapshot[];
  readonly #firsts: Page[] = [];
  /** In the order that they are evicted. A page is let go before its parent, so the first is always a leaf. */
  readonly #idle = new Set<Page>();
  readonly #free: number[] = [];
  #neverUsed = 0;

  constructor(size?: number, snapshots = 0) {
    this.size = size;
    this.#snapshots = Array.from({ length: snapshots }, (_, id) => ({ id, page: undefined, written: 0, users: 0 }));
  }

  /** The pages that no sequence has. */
  get available(): number {
    return (this.size ?? Number.POSITIVE_INFINITY) - this.#neverUsed + this.#free.length + this.#idle.size;
  }

  get hasSnapshots(): boolean {
    return this.#snapshots.length > 0;
  }

  /** The longest cached start of a prefix, and the last snapshot along any of its cached starts. */
  match(prefix: Prefix): { last: Page | undefined; length: number; snapshot: Snapshot | undefined } {
    const snapshots = new Map(this.#snapshots.map((own) => [own.page, own]));
    let [last, snapshot]: [Page | undefined, Snapshot | undefined] = [undefined, undefined];
    // Sequences that ran the same tokens at once have a branch each.
    for (let [length, level] = [0, this.#firsts]; ; length++) {
      const matches = level.filter((page) => standsFor(prefix, page, length));
      if (matches.length === 0) return { last, length, snapshot };
      for (const page of matches) snapshot = snapshots.get(page) ?? snapshot;
      [last, level] = [
        matches[0],
        matches.length === 1 ? matches[0].children : matches.flatMap(({ children }) => children),
      ];
    }
  }

  /** Numbers for new pages, in rising order, since neighbours are read together. It evicts as many idle pages as it must. */
  take(count: number): number[] {
    invariant(count <= this.available, "the KV pool has no page left");
    const ids: number[] = [];
    while (this.#free.length < count && this.#neverUsed < (this.size ?? Number.POSITIVE_INFINITY))
      this.#free.push(this.#neverUsed++);
    for (const page of this.#idle) {
      if (this.#free.length >= count) break;
      this.#evict(page);
    }
    while (ids.length < count) ids.push(this.#free.pop() as number);
    return ids.sort((a, b) => a - b);
  }

  /** For numbers that were taken, and never became pages. */
  giveBack(ids: readonly number[]): void {
    for (const id of ids) this.#free.push(id);
  }

  /** Adds a page that has been computed, which the caller then holds. */
  add(page: Pick<Page, "id" | "token" | "phase" | "origin" | "parent">): Page {
    const { id, token, phase, origin, parent } = page;
    const added = { id, token, phase, origin, parent, children: [], holders: 1, isEvicted: false };
    (parent?.children ?? this.#firsts).push(added);
    return added;
  }

  hold(pages: readonly Page[]): void {
    for (const page of pages) if (page.holders++ === 0) this.#idle.delete(page);
  }

  /** With `areWrong`, for a rejected draft, those that nothing else needs are not kept. */
  release(pages: readonly Page[], areWrong = false): void {
    for (const page of pages.toReversed()) {
      if (--page.holders > 0) continue;
      if (areWrong && page.children.length === 0) this.#evict(page);
      else this.#idle.add(page);
    }
  }

  evictIdle(): void {
    for (const page of this.#idle) this.#evict(page);
  }

  /** Marks a snapshot as needed by a step, until its `users` is lowered again. */
  use(snapshot: Snapshot): Snapshot {
    snapshot.users++;
    this.#snapshots.push(...this.#snapshots.splice(this.#snapshots.indexOf(snapshot), 1));
    return snapshot;
  }

  /** One to overwrite, if any is not in use. `restored` is read by the same step before it is written, so it is the last resort. */
  claimSnapshot(restored: Snapshot | undefined): Snapshot | undefined {
    const unused = this.#snapshots.filter(({ users }) => users === 0);
    const chosen =
      unused.find(({ page }) => !page || page.isEvicted) ?? unused[0] ?? (restored?.users === 1 ? restored : undefined);
    if (!chosen) return undefined;
    chosen.page = undefined;
    return this.use(chosen);
  }

  #evict(page: Page): void {
    const siblings = page.parent?.children ?? this.#firsts;
    siblings.splice(siblings.indexOf(page), 1);
    page.isEvicted = true;
    this.#idle.delete(page);
    this.#free.push(page.id);
  }
}
