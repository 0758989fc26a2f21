import { TABLES } from "./unicode-tables.js";

/**
 * Characters as the reference tokenizers see them. Each part of those has the tables of its own version of Unicode, and a
 * model was trained on what they gave, whatever this runtime knows.
 */

/** The ranges of a table, to stand within a pattern's class. */
export function classOf(table: keyof typeof TABLES): string {
  let bound = 0;
  const spelt = (step: string, index: number): string => {
    bound += Number.parseInt(step, 36);
    return index % 2 === 0 ? `\\u{${bound.toString(16)}}-` : `\\u{${(bound - 1).toString(16)}}`;
  };
  return TABLES[table].trim().split(/\s+/).map(spelt).join("");
}

/** What a pattern's classes should see of a text: a character that the version lacks is a noncharacter of the same length. */
export function seenBy({ source }: RegExp, unassigned: "unassigned15" | "unassigned16"): (text: string) => string {
  if (!/\\p\{/i.test(source)) return (text) => text;
  const newer = new RegExp(`[${classOf(unassigned)}](?<!\\p{Cn})`, "gu");
  return (text) => text.replace(newer, ({ length }) => (length === 1 ? "\uFFFF" : "\u{10FFFF}"));
}

const KNOWN_IN_9 = new RegExp(`[^${classOf("unassigned9")}]+`, "gu");

/** By Unicode 9, which leaves later characters as they are, and moves no mark past one. */
export function normalized(text: string, form: string): string {
  return text.normalize(form) === text ? text : text.replace(KNOWN_IN_9, (run) => run.normalize(form));
}

/** Each character on its own, as `tokenizers` does it. JavaScript would give a word's last sigma its final form. */
export function lowerCase(text: string): string {
  return text.replaceAll("\u03A3", "\u03C3").toLowerCase();
}
