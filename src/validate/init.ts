import { Document, isScalar, Scalar, visit } from "yaml";
import { type HirModule, weightsOf } from "../graph/blocks.js";
import { isPacked, matrixOf, storedBytes } from "../graph/format.js";
import { PlanrunError } from "../host/errors.js";
import type { Host } from "../host/host.js";
import { type DeviceProfile, type DeviceSpec, deviceName, findDevice, usableBytes } from "../host/profile.js";
import { formatBytes } from "../host/text.js";
import type { Model } from "../models/model.js";
import { ExecutionPlan, internalsOf } from "../plan/execution-plan.js";
import { type PlanData, type PlanDocument, planSchema, SCHEMA_VERSION } from "../plan/schema.js";
import { estimateSeconds } from "../planner/cost.js";
import { contextTokensOf } from "../planner/plan-model.js";
import { type Program, regionBytes } from "../planner/program.js";
import { transformedFormat } from "../planner/transformation.js";
import { candidates, reasonOf } from "./chain.js";
import { type Machine, thisMachine } from "./machine.js";
import { demandModel, givenProfile, type ModelOptions } from "./stages.js";

export interface InitOptions extends ModelOptions {
  readonly model: string;
  /** A profile's path. Default: this machine. */
  readonly profile?: string;
  /** The device memory that the plan may use. */
  readonly memory?: number;
}

/** What is given up to fit. */
interface Compromise {
  readonly bits?: number;
  readonly group?: number;
  readonly context: number;
  readonly chunk: number;
}

const USEFUL_CONTEXT = 2048;
const LEAST_CONTEXT = 16;

function halvings(from: number, to: number): number[] {
  return from <= to ? [from] : [from, ...halvings(Math.max(to, Math.floor(from / 2)), to)];
}

/** A floor under a compromise's device memory, from the blocks alone. It spares planning those that cannot fit. */
function leastBytes(graph: HirModule, { bits, group, context }: Omit<Compromise, "chunk">): number {
  const transformation = transformationOf({ bits, group });
  const weights = new Map(graph.blocks.flatMap(weightsOf).map((weight) => [weight.name, weight]));
  const stored = [...weights.values()].map((weight) =>
    storedBytes(matrixOf(transformedFormat(transformation, weight), weight.shape)),
  );
  const cached = graph.blocks.map((block) =>
    block.kind === "attention"
      ? block.state.heads * block.state.headSize * Math.min(context, block.state.window ?? context)
      : 0,
  );
  // Keys and values, as f16.
  return [...stored, ...cached.map((values) => 4 * values)].reduce((sum, bytes) => sum + bytes);
}

function transformationOf({ bits, group }: Pick<Compromise, "bits" | "group">): PlanData["weight_transformation"] {
  return (
    bits ? { mode: "affine", bits, group_size: group } : { mode: "preserve_checkpoint" }
  ) as PlanData["weight_transformation"];
}

/**
 * From the least given up to the most: a smaller prefill chunk, context down to 2048 and weights down to 4 bits; then
 * context down to 512; and only then fewer bits, which cost far more quality, and the rest of the context. A checkpoint
 * that is quantized already keeps its weights.
 */
function compromises(graph: HirModule, fullContext: number): Compromise[] {
  const rounds = [
    [[undefined, 8, 6, 5, 4], USEFUL_CONTEXT, 32],
    [[4, 3, 2], USEFUL_CONTEXT / 4, 32],
    [[4, 2], LEAST_CONTEXT, 1],
  ] as const;
  const isQuantized = graph.blocks.flatMap(weightsOf).some(({ format }) => isPacked(format));
  return rounds.flatMap(([widths, leastContext, leastChunk]) =>
    (isQuantized ? [undefined] : widths).flatMap((bits) => {
      // A matrix that the group does not divide stays float, so a smaller group can give the smaller model.
      const [group] = [64, 32, 16].sort(
        (a, b) => leastBytes(graph, { bits, group: a, context: 0 }) - leastBytes(graph, { bits, group: b, context: 0 }),
      );
      return halvings(fullContext, leastContext).flatMap((context) =>
        [256, leastChunk].map((chunk) => ({ bits, group, context, chunk })),
      );
    }),
  );
}

function documentOf(
  model: string,
  device: DeviceSpec,
  { bits, group, context, chunk }: Compromise,
  memory: number | undefined,
): PlanDocument {
  return {
    schema_version: SCHEMA_VERSION,
    model,
    device,
    fallback: undefined,
    weight_transformation: transformationOf({ bits, group }),
    limits: { context_tokens: context, prefill_chunk_tokens: Math.min(chunk, context), device_memory_bytes: memory },
  };
}

interface Fit {
  readonly document: PlanDocument;
  readonly compromise: Compromise;
  readonly program: Program;
}

function attempt(document: PlanDocument, machine: Machine, model: Model) {
  const [candidate] = candidates(planSchema.parse(document), machine, model.graph);
  return candidate;
}

function yamlOf({ document, compromise, program }: Fit, fullContext: number, where: string): string {
  const { bits, context } = compromise;
  const cut = context < fullContext ? `The context is cut from ${fullContext} tokens to fit. ` : "";
  const reasons: Record<string, string> = {
    device: `The fastest kind of device ${where} that can hold the model.`,
    fallback: "The plan fits there too, should the first device fail.",
    weight_transformation: bits
      ? `The checkpoint's own weights do not fit; at ${bits} bits they take ${formatBytes(regionBytes(program, ["weight"]))}.`
      : "The weights fit as they are, so none loses precision.",
    limits: `${cut}The state takes ${formatBytes(regionBytes(program, ["state"]))}.`,
  };
  const yaml = new Document(document);
  yaml.commentBefore = ` Written by planrun init. It takes ${regionBytes(program)} bytes (${formatBytes(regionBytes(program))}) of device memory.`;
  visit(yaml, {
    Pair(_, { key }, ancestors) {
      if (ancestors.length === 2 && isScalar(key) && reasons[String(key.value)])
        key.commentBefore = ` ${reasons[String(key.value)]}`;
    },
    Map(_, map) {
      map.flow = map.has("backend") || map.has("mode");
      // YAML 1.1 readers take a plain `gpu:0` inside braces for a key.
      if (map.has("backend")) Object.assign(map.get("device", true) ?? {}, { type: Scalar.QUOTE_DOUBLE });
    },
  });
  return yaml.toString({ lineWidth: 0 });
}

/** The text of a plan that fits, with its reasons as comments. It reads the model's headers only. */
export async function initPlan(host: Host, options: InitOptions): Promise<string> {
  const { profile = "local", memory } = options;
  const blank = ExecutionPlan.fullyResident({ backend: "cpu", device: "cpu:0" });
  const model = await demandModel(host, blank, options.model, options);
  const machine =
    profile === "local" ? await thisMachine(host, [{ backend: "webgpu" }]) : { profile: givenProfile(host, profile) };
  // The plan may be saved anywhere, so a path in it must not depend on the working directory.
  const onDisk = host.disk.resolve(undefined, options.model);
  const source = host.disk.exists(onDisk) ? onDisk : options.model;
  const fullContext = contextTokensOf(internalsOf(blank).data, model.graph);
  const specOf = ({ backend, device }: DeviceProfile): DeviceSpec => ({ backend, device });
  const devices = machine.profile.devices
    .filter(({ backend }) => backend !== "reference")
    .sort((a, b) => estimateSeconds(a) - estimateSeconds(b))
    .map(specOf);

  const ladder = compromises(model.graph, fullContext);
  const reasons: string[] = [];
  for (const [index, device] of devices.entries()) {
    const room = Math.min(
      memory ?? Number.POSITIVE_INFINITY,
      usableBytes(findDevice(machine.profile, device) as DeviceProfile) ?? Number.POSITIVE_INFINITY,
      device.device.startsWith("gpu:") ? Number.POSITIVE_INFINITY : machine.profile.host_memory_bytes,
    );
    let reason = "";
    // The last is the smallest, and is always tried, for the figure that a refusal gives.
    for (const compromise of ladder.filter((step) => step === ladder.at(-1) || leastBytes(model.graph, step) <= room)) {
      const document = documentOf(source, device, compromise, memory);
      const candidate = attempt(document, machine, model);
      const { program } = candidate;
      if (program && candidate.findings.length === 0) {
        const spare = devices.slice(index + 1).find(({ backend }) => backend === "cpu");
        const fallback =
          spare && attempt({ ...document, device: spare }, machine, model).findings.length === 0 ? [spare] : undefined;
        return yamlOf(
          { document: { ...document, fallback }, compromise, program },
          fullContext,
          profile === "local" ? "on this machine" : "in the profile",
        );
      }
      reason = reasonOf(candidate);
    }
    reasons.push(`\n  ${deviceName(device)}: at the least, ${reason}`);
  }
  throw new PlanrunError(
    "does_not_fit",
    `no plan for ${model.files.label} fits:${reasons.join("") || " there is no device"}`,
  );
}
