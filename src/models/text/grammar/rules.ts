import { PlanrunError } from "../../../host/errors.js";
import { once } from "../../../host/once.js";

/**
 * Grammars over bytes, which are matched as the bytes come. Nothing is compiled ahead: a rule is given what follows it, and
 * gives the points at which its first byte can be read. No point is a dead end, so any text that is accepted can be finished.
 */

/** One way to read the next byte. It is immutable, so trying a token costs no copy. */
export interface Point {
  step(byte: number): Points;
}

export type Points = readonly Point[];
/** It gives the same points at every call, so that alternatives which end together merge. */
export type Next = () => Points;
export type Rule = (next: Next) => Points;

export const refusal = (reason: string): PlanrunError =>
  new PlanrunError("input_invalid", `the JSON Schema cannot be honoured: ${reason}`);

/** About half a second's work, in steps of a point. It is counted and not timed, so that a refusal does not depend on the machine. */
const MOST_EFFORT = 4_000_000;
let effortLeft = Number.POSITIVE_INFINITY;

export function spend(effort: number): void {
  effortLeft -= effort;
  if (effortLeft < 0) throw refusal("it is too intricate to follow; simplify its patterns and unions");
}

/** Bounds the work of compiling one schema, or of choosing one token. */
export function withinEffort<Result>(work: () => Result): Result {
  const before = effortLeft;
  effortLeft = MOST_EFFORT;
  try {
    return work();
  } catch (error) {
    throw error instanceof RangeError ? refusal("it nests or repeats too deeply") : error;
  } finally {
    effortLeft = before;
  }
}

const END: Point = { step: () => [] };
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export const NOTHING: Rule = (next) => next();

export function literal(text: string): Rule {
  const bytes = encoder.encode(text);
  const from = (at: number, next: Next): Points => {
    if (at === bytes.length) return next();
    const rest = once(() => from(at + 1, next));
    return [{ step: (byte) => (byte === bytes[at] ? rest() : []) }];
  };
  return (next) => from(0, next);
}

export const sequence =
  (...rules: readonly Rule[]): Rule =>
  (next) =>
    rules.reduceRight<Next>((rest, rule) => once(() => rule(rest)), next)();
export const choice =
  (...rules: readonly Rule[]): Rule =>
  (next) =>
    rules.flatMap((rule) => rule(next));
export const optional = (...rules: readonly Rule[]): Rule => choice(NOTHING, sequence(...rules));

/** For recursion. The rule is made when it is first reached. */
export function lazy(make: () => Rule): Rule {
  const made = once(make);
  return (next) => made()(next);
}

export function upTo(most: number, ...rules: readonly Rule[]): Rule {
  return most === 0
    ? NOTHING
    : optional(
        ...rules,
        lazy(() => upTo(most - 1, ...rules)),
      );
}

/** Whitespace between the parts of a value. It is bounded, since a model whose choice is masked often takes spaces for ever. */
export const GAP = choice(
  NOTHING,
  literal(" "),
  sequence(literal("\n"), optional(literal("\n")), upTo(32, literal(" "))),
);

/** The place that a text has reached in a grammar. */
export class Cursor {
  readonly #points: Points;
  #steps: Map<number, Cursor | null> | undefined;

  private constructor(points: Points) {
    this.#points = points.length > 1 ? [...new Set(points)] : points;
  }

  static at(rule: Rule): Cursor {
    return new Cursor(rule(once(() => [END])));
  }

  get canEnd(): boolean {
    return this.#points.includes(END);
  }

  /** How many different bytes can come next, counted up to `most`. */
  choices(most = 256): number {
    let count = 0;
    for (let byte = 0; byte < 256 && count < most; byte++) if (this.step(byte)) count++;
    return count;
  }

  /** Steps are kept, so tokens that start alike share the work. */
  step(byte: number): Cursor | null {
    this.#steps ??= new Map();
    let next = this.#steps.get(byte);
    if (next === undefined) {
      spend(8 + this.#points.length);
      const points = this.#points.flatMap((point) => point.step(byte));
      const isSame = points.length === this.#points.length && points.every((point, at) => point === this.#points[at]);
      next = points.length === 0 ? null : isSame ? this : new Cursor(points);
      this.#steps.set(byte, next);
    }
    return next;
  }

  after(bytes: Uint8Array): Cursor | null {
    let cursor: Cursor | null = this;
    for (let at = 0; cursor && at < bytes.length; at++) cursor = cursor.step(bytes[at]);
    return cursor;
  }
}

interface Trail {
  readonly byte: number;
  readonly before?: Trail;
}

function textOf(last: Trail | undefined): string {
  const bytes: number[] = [];
  for (let trail = last; trail; trail = trail.before) bytes.push(trail.byte);
  spend(bytes.length);
  return decoder.decode(Uint8Array.from(bytes.reverse()));
}

/** A rule, and then one that depends on the text which it matched. If there is none, the first cannot end there. */
export function capture(rule: Rule, follow: (text: string) => Rule | undefined): Rule {
  const pointsAt = (cursor: Cursor, trail: Trail | undefined, next: Next): Points => [
    {
      step(byte) {
        const stepped = cursor.step(byte);
        return stepped ? pointsAt(stepped, { byte, before: trail }, next) : [];
      },
    },
    ...((cursor.canEnd && follow(textOf(trail))?.(next)) || []),
  ];
  return (next) => pointsAt(Cursor.at(rule), undefined, next);
}

/** What both rules match. The caller must see to it that they cannot lead each other to a dead end. */
export function both(first: Rule, second: Rule): Rule {
  const pointsAt = (one: Cursor | null, other: Cursor | null, next: Next): Points =>
    one && other
      ? [
          { step: (byte) => pointsAt(one.step(byte), other.step(byte), next) },
          ...(one.canEnd && other.canEnd ? next() : []),
        ]
      : [];
  return (next) => pointsAt(Cursor.at(first), Cursor.at(second), next);
}

/** Any bytes that hold none of the `markers`, and that begin, after any whitespace, with none of the `starts`. */
export function freeText(markers: readonly string[], starts: readonly string[] = []): Rule {
  const spelt = (texts: readonly string[]): string[] =>
    texts.map((text) => String.fromCharCode(...encoder.encode(text)));
  const [anywhere, first] = [spelt(markers), spelt(starts)];
  const begins = (all: readonly string[], text: string): boolean => all.some((marker) => marker.startsWith(text));
  return (next) => {
    const known = new Map<string, Points>();
    // `tail` is the longest end of the text that may begin a marker, and `head` all of it while that may begin a start.
    const pointsAt = (tail: string, head: string | undefined): Points => {
      const step = (byte: number): Points => {
        const character = String.fromCharCode(byte);
        let longer = tail + character;
        const opening = head === undefined ? undefined : (head + character).trimStart();
        if (anywhere.some((marker) => longer.endsWith(marker)) || first.includes(opening as string)) return [];
        while (longer && !begins(anywhere, longer)) longer = longer.slice(1);
        return pointsAt(longer, opening !== undefined && begins(first, opening) ? opening : undefined);
      };
      const key = JSON.stringify([tail, head]);
      if (!known.has(key)) known.set(key, [{ step }, ...next()]);
      return known.get(key) as Points;
    };
    return pointsAt("", "");
  };
}
