import { z } from "zod/v3";
import { canonicalJson, digestText } from "../../host/digest.js";
import { deviceProfileSchema } from "../../host/profile.js";
import { isRecord } from "../../host/text.js";
import { fileDigestSchema, sha256Schema } from "../../models/lock.js";
import { parseVersioned } from "../../plan/files.js";

export const RECORD_VERSION = 1;
export const MAX_RECORD_BYTES = 64 * 2 ** 20;

const strict = <Shape extends z.ZodRawShape>(shape: Shape) => z.object(shape).strict();
const count = z.number().int().min(0);
const tokens = z.array(count).min(1);
const spec = { backend: z.string(), device: z.string() };

export const recordSchema = strict({
  record_version: z.literal(RECORD_VERSION),
  engine_version: z.string(),
  numerics_version: count.optional().describe("The version of the kernels' arithmetic. Absent: 1."),
  plan: z.record(z.unknown()).describe("The resolved plan, in canonical form."),
  model: strict({
    source: z.string().describe("A hub id, a URL without its secrets, or an absolute path."),
    revision: z.string().optional().describe("The hub commit."),
    directory: z.string().optional().describe("The local copy that was loaded, which replay uses if it is there."),
    file: z.string().optional(),
    files: z.record(fileDigestSchema.strict()),
    absent: z.array(z.string()).describe("Files that would have been read if they were there."),
  }),
  devices: z
    .array(
      deviceProfileSchema
        .pick({ backend: true, device: true, description: true, features: true, limits: true, geometries: true })
        .extend({ position: count }),
    )
    .min(1)
    .describe("Each device and driver that made tokens, and the first new token that it made."),
  fallbacks: z.array(strict({ ...spec, reason: z.string(), position: count.optional() })),
  input: strict({
    messages: z.array(z.record(z.unknown())).optional(),
    prompt: z.string().optional(),
    template_variables: z.record(z.unknown()).optional(),
  }),
  prompt_tokens: tokens,
  decoded_spans: z
    .array(z.tuple([count, count]))
    .describe("Ranges of the prompt whose state an earlier call's decoding had left."),
  settings: strict({
    temperature: z.number().min(0),
    top_k: count,
    top_p: z.number().gt(0).max(1),
    min_p: z.number().min(0).max(1),
    repetition_penalty: z.number().gt(0),
    seed: count,
    max_tokens: count.nullable(),
    stop: z.array(z.string()),
    ignore_eos: z.boolean(),
    constraint: strict({ json_schema: z.record(z.unknown()), end_tokens: z.array(count) }).optional(),
  }),
  tokens,
  text: z.string(),
  finish_reason: z.string(),
  logits: strict({
    digest: sha256Schema.describe("Of the checksums."),
    checksums: z.array(count).describe("For each token, 32 bits that a change of any one logit changes."),
    best: z.array(z.number()).describe("For each token, the greatest score."),
  }),
  timings: z.record(z.number()),
  seals: z.record(z.string()).describe("A short digest of each other part, which shows which one was edited."),
}).describe("One generation, with all that planrun replay needs to repeat it.");

export type RunRecord = z.output<typeof recordSchema>;

export function sealsOf(record: object): Record<string, string> {
  const parts = Object.entries(record).flatMap(([key, value]): [string, unknown][] => {
    if (key === "seals") return [];
    return isRecord(value) && key !== "timings"
      ? Object.entries(value).map(([inner, part]) => [`${key}.${inner}`, part])
      : [[key, value]];
  });
  return Object.fromEntries(
    parts
      .filter(([, value]) => value !== undefined)
      .map(([name, value]) => [name, digestText(canonicalJson(value)).slice(0, 8)]),
  );
}

/** The parts of a record that are not as they were written. */
export function editedParts(record: Pick<RunRecord, "seals">): string[] {
  const now = sealsOf(record);
  return Object.keys({ ...record.seals, ...now }).filter((name) => now[name] !== record.seals[name]);
}

export function parseRecord(bytes: Uint8Array, label: string): RunRecord {
  return parseVersioned(bytes, label, recordSchema, "record_version", RECORD_VERSION, "record_invalid");
}
