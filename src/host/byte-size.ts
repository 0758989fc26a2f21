import { z } from "zod/v3";

/** `MB` is decimal and `MiB` binary. `Mb` and a bare `M` are refused, since people mean different things by them. */
const SIZE = /^(\d+(?:\.\d+)?) ?(B|[kKMGT]B|[KMGT]iB)$/;

export function parseByteSize(text: string): number | undefined {
  const match = SIZE.exec(text);
  if (!match) return undefined;
  const [, amount, unit] = match;
  const scale = (unit.includes("i") ? 1024 : 1000) ** "BKMGT".indexOf(unit[0].toUpperCase());
  // In integers, because 4.35 * 1000 is 4349.999... in floating point.
  const [whole, fraction = ""] = amount.split(".");
  const bytes = Number((BigInt(whole + fraction) * BigInt(scale)) / 10n ** BigInt(fraction.length));
  return Number.isSafeInteger(bytes) ? bytes : undefined;
}

export const BYTE_SIZE_RULE = 'must be a whole number of bytes below 2^53, or a size such as "512 MiB" or "1.5GB"';

const message = BYTE_SIZE_RULE;

export const byteSize = z
  .union(
    [z.number().int(message).min(0, message).max(Number.MAX_SAFE_INTEGER, message), z.string().regex(SIZE, message)],
    {
      errorMap: () => ({ message }),
    },
  )
  .transform((value, context) => {
    const bytes = typeof value === "number" ? value : parseByteSize(value);
    if (bytes !== undefined) return bytes;
    context.addIssue({ code: "custom", message });
    return z.NEVER;
  });
