import { isRefusal, PlanrunError } from "../../host/errors.js";
import type { Host, TransferOptions } from "../../host/host.js";
import type { DeviceSpec } from "../../host/profile.js";
import { demandLanguageModel } from "../../models/kinds.js";
import { type Model, modelFrom } from "../../models/model.js";
import { ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { contextTokensOf } from "../../planner/bounds.js";
import { candidates, chooseDevice } from "../../validate/chain.js";
import { demandSuitableModel } from "../../validate/validated.js";
import type { Choice, Sequence } from "../kv/sequence.js";
import { type LoadedModel, loadOnCandidate } from "../loading/loaded-model.js";
import type { RunRecord } from "../record/schema.js";
import type { Sampling } from "../settings.js";
import { type Constraint, Constraints } from "../tasks/generation/constraint.js";
import { machineFor, type RecordedDevice, type ReplayOptions, reopen, SETTLED } from "./reopen.js";

export interface ReplayReport {
  /** Nothing changed, and the outputs are the record's: to the bit, or under another device or numerics, to the token. */
  readonly matches: boolean;
  /** The files and settings that are not as recorded. */
  readonly differences: readonly string[];
  /** What else is not as recorded, and could explain outputs that part. */
  readonly notes: readonly string[];
  /** How many tokens came out as recorded. */
  readonly tokens_matched: number;
  /** The first token that differs, and by how much this run's logit for its own choice is above that for the record's. */
  readonly first_token_difference: {
    readonly position: number;
    readonly recorded: number;
    readonly replayed: number;
    readonly logit_gap: number;
  } | null;
  /** The position of the first token whose logits differ in any bit. */
  readonly first_logits_difference: number | null;
  /** The most that the greatest score differed by, up to the first differing token. */
  readonly max_logit_difference: number;
}

/** Feeds tokens as the recorded run did: by prefill, but for the spans that it had decoded. */
async function feed(
  sequence: Sequence,
  tokens: readonly number[],
  decoded: RunRecord["decoded_spans"],
  sampling: Sampling,
): Promise<Choice> {
  const isDecoded = (at: number): boolean => decoded.some(([from, to]) => from <= at && at < to);
  const chunk = sequence.variant("prefill").dims.rows;
  sequence.truncateFor(tokens, "none");
  for (let start = 0; ; ) {
    let end = start + 1;
    while (!isDecoded(start) && end < tokens.length && end - start < chunk && !isDecoded(end)) end++;
    const choice = await sequence.step(
      isDecoded(start) ? "decode" : "prefill",
      tokens.slice(start, end),
      end === tokens.length ? sampling : undefined,
      { logits: true },
    );
    if (choice) return choice;
    start = end;
  }
}

async function loadedFor(
  host: Host,
  record: RunRecord,
  model: Model,
  spec: DeviceSpec,
  recorded: RecordedDevice | undefined,
  notes: string[],
  options: TransferOptions,
): Promise<LoadedModel> {
  const settled = {
    ...SETTLED,
    device: { backend: spec.backend, device: spec.device },
    // A run that fell back, or that is replayed elsewhere, has all its ranks on the one device.
    ...((spec !== record.devices[0] || record.fallbacks.some(({ position }) => position === undefined)) && {
      rank_devices: null,
    }),
  };
  const plan = ExecutionPlan.parse(JSON.stringify({ ...record.plan, ...settled }), { file: "the record's plan" });
  const { data } = internalsOf(plan);
  demandSuitableModel(plan, model.graph);
  const all = [...record.prompt_tokens, ...record.tokens];
  if (all.length > contextTokensOf(data, model.graph) || all.some((token) => token >= model.graph.vocabularySize)) {
    throw new PlanrunError("record_invalid", "the record's tokens do not fit the model's context or vocabulary");
  }
  const machine = await machineFor(host, [spec, ...(data.rank_devices ?? [])], recorded, notes);
  const { chosen, findings } = chooseDevice(candidates(data, machine, model.graph), false);
  if (!chosen)
    throw new PlanrunError("device_unavailable", findings.map(({ message }) => message).join("; "), {
      hint: "--device replays on another device",
    });
  return loadOnCandidate(host, plan, model, chosen, options);
}

/** This run's choices, up to the first that is not the record's. */
async function rerun(
  host: Host,
  record: RunRecord,
  model: Model,
  elsewhere: DeviceSpec | undefined,
  notes: string[],
  options: TransferOptions & { readonly constraint?: Constraint },
): Promise<Choice[]> {
  const {
    temperature,
    top_k: topK,
    top_p: topP,
    min_p: minP,
    repetition_penalty: repetitionPenalty,
    seed,
  } = record.settings;
  const sampling = { temperature, topK, topP, minP, repetitionPenalty, seed };
  const stretches = elsewhere ? [{ ...record.devices[0], position: 0 }] : record.devices;
  const choices: Choice[] = [];
  for (const [index, recorded] of stretches.entries()) {
    const end = Math.min(stretches[index + 1]?.position ?? Number.POSITIVE_INFINITY, record.tokens.length);
    const { dispose, sequence } = await loadedFor(
      host,
      record,
      model,
      elsewhere ?? recorded,
      elsewhere ? undefined : recorded,
      notes,
      options,
    );
    try {
      for (const first = choices.length; choices.length < end; ) {
        options.signal?.throwIfAborted();
        const before = record.tokens.slice(0, choices.length);
        const free = (await (choices.length === first
          ? feed(sequence, [...record.prompt_tokens, ...before], index === 0 ? record.decoded_spans : [], sampling)
          : sequence.step("decode", before.slice(-1), sampling, { logits: true }))) as Choice;
        const choice = (await options.constraint?.choose(free, [...record.prompt_tokens, ...before], sampling)) ?? free;
        if (choice.token !== record.tokens[choices.length]) return [...choices, choice];
        choices.push({ ...choice, logits: undefined });
      }
    } finally {
      await dispose();
    }
  }
  return choices;
}

/** Runs a record again from its prompt's tokens, and compares. */
export async function replay(host: Host, record: RunRecord, options: ReplayOptions = {}): Promise<ReplayReport> {
  const { files, differences, notes, elsewhere, mustBeExact } = await reopen(host, record, options);
  let choices: Choice[] = [];
  try {
    const model = demandLanguageModel(await modelFrom(files));
    const { json_schema, end_tokens } = record.settings.constraint ?? {};
    const constraints =
      json_schema && new Constraints(host, await model.readTokenizer(), model.graph.vocabularySize, 1);
    try {
      const constraint = json_schema && (await constraints?.open(json_schema, new Set(end_tokens)));
      choices = await rerun(host, record, model, elsewhere, notes, { ...options, constraint });
    } finally {
      await constraints?.close();
    }
  } catch (error) {
    // What has changed may be why it cannot run, and is then the better thing to report.
    if (
      differences.length === 0 ||
      !(isRefusal(error) || (error instanceof PlanrunError && error.code === "logits_invalid"))
    )
      throw error;
    notes.push(`it could not be run: ${error.message}`);
  }

  const position = choices.findIndex(({ token }, at) => token !== record.tokens[at]);
  const bits = choices.findIndex(({ checksum }, at) => checksum !== record.logits.checksums[at]);
  const parted = choices[position] as Choice | undefined;
  const recorded = record.tokens[position];
  return {
    matches: differences.length === 0 && !parted && (bits < 0 || !mustBeExact),
    differences,
    notes,
    tokens_matched: parted ? position : choices.length,
    first_token_difference: parted?.logits
      ? { position, recorded, replayed: parted.token, logit_gap: parted.logits[parted.token] - parted.logits[recorded] }
      : null,
    first_logits_difference: bits < 0 ? null : bits,
    max_logit_difference: choices.reduce(
      (most, { best }, at) => Math.max(most, Math.abs(best - (record.logits.best[at] ?? best))),
      0,
    ),
  };
}
