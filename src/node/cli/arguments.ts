import { type Command, InvalidArgumentError } from "commander";
import { BYTE_SIZE_RULE, parseByteSize } from "../../host/byte-size.js";
import { suggest } from "../../host/text.js";
import { EXAMPLE_SELECTORS, isSelector } from "../../plan/device-names.js";

/** How the values of flags are read. */

export function number(text: string): number {
  if (text.trim() === "" || !Number.isFinite(Number(text))) throw new InvalidArgumentError("It must be a number.");
  return Number(text);
}

export function count(text: string): number {
  if (!/^[1-9]\d{0,8}$/.test(text)) throw new InvalidArgumentError("It must be a whole number above 0.");
  return Number(text);
}

export function upTo(most: number): (text: string) => number {
  return (text) => {
    if (!/^\d+$/.test(text) || Number(text) > most)
      throw new InvalidArgumentError(`It must be a whole number from 0 to ${most}.`);
    return Number(text);
  };
}

export function repeated(text: string, earlier: string[] = []): string[] {
  return [...earlier, text];
}

export function size(text: string): number {
  const bytes = parseByteSize(/^\d+$/.test(text) ? `${text} B` : text);
  if (bytes === undefined) throw new InvalidArgumentError(`It ${BYTE_SIZE_RULE}.`);
  return bytes;
}

export function tokenList(text: string): number[] {
  const items = text
    .replace(/^\s*\[|\]\s*$/g, "")
    .split(/[\s,]+/)
    .filter(Boolean);
  if (!items.every((item) => /^-?\d+$/.test(item)))
    throw new InvalidArgumentError("It must be whole numbers with commas between.");
  return items.map(Number);
}

/** Commander would keep the last of two values, and drop the other without a word. */
export function refuseRepeats(command: Command): void {
  for (const option of command.options.filter(({ required, parseArg }) => required && parseArg !== repeated)) {
    let first: string | undefined;
    command.on(`option:${option.name()}`, (value: string) => {
      first ??= value;
      if (value !== first)
        command.error(`error: option '${option.flags}' takes one value, and was given more than once`);
    });
  }
}

export function selector(text: string): string {
  if (!isSelector(text)) throw new InvalidArgumentError(`That is no device; ${suggest(text, EXAMPLE_SELECTORS)}`);
  return text;
}
