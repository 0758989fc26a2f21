import { isRefusal, PlanrunError } from "../../host/errors.js";
import type { Host, ModelFiles, TransferOptions } from "../../host/host.js";
import { type DeviceProfile, type DeviceSpec, deviceName, findDevice } from "../../host/profile.js";
import { demandLanguageModel } from "../../models/kinds.js";
import { digestsOf, fileDifference } from "../../models/lock.js";
import { type Model, modelFrom } from "../../models/model.js";
import { ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { contextTokensOf } from "../../planner/bounds.js";
import { candidates, chooseDevice } from "../../validate/chain.js";
import { thisMachine } from "../../validate/machine.js";
import { demandSuitableModel } from "../../validate/validated.js";
import { Constraint } from "../generation/constraint.js";
import type { Choice, Sequence } from "../generation/sequence.js";
import type { Sampling } from "../generation/settings.js";
import { loadSeat, type Seat } from "../seat.js";
import { editedParts, type RunRecord } from "./schema.js";

export interface ReplayOptions extends TransferOptions {
  /** Where the model's files are, in place of where the record says. */
  readonly model?: string;
  /** Run here, in place of the record's devices. */
  readonly device?: DeviceSpec;
}

export interface ReplayReport {
  /** Nothing changed, and the outputs are the record's: to the bit, or on another device, to the token. */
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

type RecordedDevice = RunRecord["devices"][number];

/** Always from the bytes: a kept digest says only that a file has not been written to. */
async function fileDifferences(
  files: ModelFiles,
  { files: expected, absent }: RunRecord["model"],
  options: TransferOptions,
): Promise<string[]> {
  await files.fetch(Object.keys(expected), options);
  const names = [...Object.keys(expected), ...absent];
  const actual = await digestsOf(files, names, true);
  return names.flatMap((name) => fileDifference(name, expected[name], actual[name]) ?? []);
}

/** This machine's device, held to what the recorded one had that decides the arithmetic. */
function heldTo(recorded: RecordedDevice, local: DeviceProfile, notes: string[]): DeviceProfile {
  const lacking = recorded.features.filter((feature) => !local.features.includes(feature));
  const name = deviceName(recorded);
  if (recorded.backend === "cpu" && lacking.length > 0)
    notes.push(`${name} had ${lacking.join(", ")}, which it lacks here`);
  if (recorded.backend === "webgpu" && recorded.description !== local.description)
    notes.push(`${name} was ${recorded.description}, and here is ${local.description}`);
  return {
    ...local,
    geometries: recorded.geometries,
    features: local.features.filter((feature) => recorded.features.includes(feature)),
  };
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

async function seatFor(
  host: Host,
  record: RunRecord,
  model: Model,
  spec: DeviceSpec,
  adjust: (local: DeviceProfile) => DeviceProfile,
  options: TransferOptions,
): Promise<Seat> {
  // The record holds what these keys led to, and the files that they name may be elsewhere. Drafting changes no bit.
  const settled = {
    device: { backend: spec.backend, device: spec.device },
    // A run that fell back, or that is replayed elsewhere, has all its ranks on the one device.
    ...((spec !== record.devices[0] || record.fallbacks.some(({ position }) => position === undefined)) && {
      rank_devices: null,
    }),
    fallback: null,
    device_policy: null,
    device_profile: null,
    generation: null,
    drafting: null,
    prediction_source: null,
    prepared_checkpoint_cache: null,
    required_device_capabilities: null,
  };
  const plan = ExecutionPlan.parse(JSON.stringify({ ...record.plan, ...settled }), { file: "the record's plan" });
  const { data } = internalsOf(plan);
  demandSuitableModel(plan, model.graph);
  const all = [...record.prompt_tokens, ...record.tokens];
  if (all.length > contextTokensOf(data, model.graph) || all.some((token) => token >= model.graph.vocabularySize)) {
    throw new PlanrunError("record_invalid", "the record's tokens do not fit the model's context or vocabulary");
  }
  const machine = await thisMachine(host, [spec, ...(data.rank_devices ?? [])]);
  const local = findDevice(machine.profile, spec);
  const devices = machine.profile.devices.map((device) => (device === local ? adjust(device) : device));
  const { chosen, findings } = chooseDevice(
    candidates(data, { ...machine, profile: { ...machine.profile, devices } }, model.graph),
    false,
  );
  if (!chosen)
    throw new PlanrunError("device_unavailable", findings.map(({ message }) => message).join("; "), {
      hint: "--device replays on another device",
    });
  return loadSeat(host, plan, model, chosen, options);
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
    const { dispose, sequence } = await seatFor(
      host,
      record,
      model,
      elsewhere ?? recorded,
      (local) => (elsewhere ? local : heldTo(recorded, local, notes)),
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
  const { source, revision, directory, file } = record.model;
  const recordedModel =
    directory !== undefined && host.disk.exists(directory) ? { source: directory, file } : { source, revision, file };
  const files = await host.openModel(
    options.model === undefined ? recordedModel : { source: options.model },
    undefined,
    { ...options, pinned: options.model === undefined },
  );
  const differences = [
    ...editedParts(record).map((name) => `the record's ${name} has been edited`),
    ...(await fileDifferences(files, record.model, options)),
  ];
  const notes =
    record.engine_version === host.version
      ? []
      : [`it was recorded by planrun ${record.engine_version}, and this is ${host.version}`];
  const isRecordedDevice = record.devices.every(
    (device) => options.device && deviceName(device) === deviceName(options.device),
  );
  const elsewhere = isRecordedDevice ? undefined : options.device;

  let choices: Choice[] = [];
  try {
    const model = demandLanguageModel(await modelFrom({ ...files, chosenFile: files.chosenFile ?? file }));
    const { json_schema, end_tokens } = record.settings.constraint ?? {};
    const constraint =
      json_schema &&
      (await Constraint.open(
        host,
        await model.readTokenizer(),
        model.graph.vocabularySize,
        json_schema,
        new Set(end_tokens),
      ));
    choices = await rerun(host, record, model, elsewhere, notes, { ...options, constraint }).finally(() =>
      constraint?.close(),
    );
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
    matches: differences.length === 0 && !parted && (bits < 0 || elsewhere !== undefined),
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
