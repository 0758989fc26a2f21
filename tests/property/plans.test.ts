import { readFileSync } from "node:fs";
import Ajv from "ajv";
import fc from "fast-check";
import { expect, it } from "vitest";
import { stringify } from "yaml";
import { explain } from "../../src/advise/explain/explanation.js";
import { ExecutionPlan, openSession, PlanError, validatePlan } from "../../src/node/index.js";
import { formatPlan } from "../../src/plan/format.js";
import { CPU, profileOf, REFERENCE, WEBGPU } from "../support/devices.js";
import { runs } from "../support/effort.js";
import { EXPECTED, editedModel, modelPath } from "../support/models.js";
import { anyPlan, mutatedPlan, runnablePlan } from "../support/random-plan.mjs";

const planOf = (document) => ExecutionPlan.parse(JSON.stringify(document));

function diagnosticsOf(text) {
  try {
    return ExecutionPlan.parse(text).validateStructure();
  } catch (error) {
    if (!(error instanceof PlanError)) throw error;
    return error.diagnostics;
  }
}

const orRefusal = (validation) =>
  validation.catch((error) => {
    if (!(error instanceof PlanError)) throw error;
  });

it("parsing and printing round-trip, and formatting changes neither meaning nor its own output", () => {
  fc.assert(
    fc.property(anyPlan(), (document) => {
      const plan = planOf(document);
      for (const text of [
        plan.toYAML(),
        JSON.stringify(plan),
        stringify(document),
        JSON.stringify(document, null, 1),
      ]) {
        const formatted = formatPlan(text, document);
        expect([ExecutionPlan.parse(text).toJSON(), ExecutionPlan.parse(formatted).digest()]).toEqual([
          plan.toJSON(),
          plan.digest(),
        ]);
        expect(formatPlan(formatted, document)).toBe(formatted);
      }
    }),
    { seed: 1, numRuns: runs(15, 120) },
  );
});

/** What JSON Schema cannot say: rules across fields, and two checks of a value's spelling. */
const isBeyondJsonSchema = ({ code, path }) =>
  ["conflict", "unknown_device"].includes(code) ||
  ["/compile/arena_alignment", "/expert_cache/scratch_bytes", "/expert_cache/prefill_bank_bytes"].includes(path);

it("ajv on the published schema agrees with zod, but for the listed rules", () => {
  const accepts = new Ajv({ strictTypes: false }).compile(JSON.parse(readFileSync("schemas/plan.schema.json", "utf8")));
  const verdicts = { true: 0, false: 0 };
  fc.assert(
    fc.property(fc.oneof(anyPlan(), { weight: 5, arbitrary: mutatedPlan() }), (document) => {
      const errors = diagnosticsOf(JSON.stringify(document)).filter(({ severity }) => severity === "error");
      verdicts[accepts(document)]++;
      return accepts(document) ? errors.every(isBeyondJsonSchema) : errors.length > 0;
    }),
    { seed: 2, numRuns: runs(750, 2500) },
  );
  expect(Math.min(verdicts.true, verdicts.false)).toBeGreaterThan(runs(150, 500));
});

it("a mutated plan never throws, and each position lies in the file", () => {
  const edit = fc.tuple(
    fc.nat(),
    fc.nat(4),
    fc.constantFrom("", ..."\t\n\r:-{}[]&*!\"'#,|>?%@`", "---\n", "<<: ", "*a", "&a ", "!!binary ", "/*", "1e999"),
  );
  fc.assert(
    fc.property(mutatedPlan(), fc.boolean(), fc.array(edit, { maxLength: 3 }), (document, asYaml, edits) => {
      const whole = asYaml ? stringify(document) : JSON.stringify(document, null, 2);
      const text = edits.reduce(
        (now, [at, cut, put]) => now.slice(0, at % (now.length + 1)) + put + now.slice((at % (now.length + 1)) + cut),
        whole,
      );
      const lines = text.split(/\r\n?|\n/);
      return diagnosticsOf(text).every(
        ({ line, column }) => line >= 1 && column >= 1 && line <= lines.length && column <= lines[line - 1].length + 1,
      );
    }),
    { seed: 3, numRuns: runs(500, 2500) },
  );
});

it("taking away a capability that the plan requires always refuses, and giving one more never does", async () => {
  const GPU = { backend: "webgpu", device: "gpu:0" };
  const [flags, features] = [
    ["exact_completion", "transfers", "collectives"],
    ["shader-f16", "subgroups", "simd"],
  ];
  const limits = { maxBufferSize: 2 ** 30, maxBindGroups: 8, minStorageBufferOffsetAlignment: 32 };
  const all = [...flags, ...features, ...Object.keys(limits)];
  const only = (names) => ({
    capabilities: Object.fromEntries(flags.map((flag) => [flag, names.includes(flag)])),
    features: features.filter((feature) => names.includes(feature)),
    limits: Object.fromEntries(Object.entries(limits).filter(([name]) => names.includes(name))),
  });
  await fc.assert(
    fc.asyncProperty(fc.subarray(all), fc.subarray(all), fc.constantFrom(...all), async (required, spare, changed) => {
      const { capabilities, ...rest } = only(required);
      const plan = planOf({
        schema_version: 4,
        device: GPU,
        required_device_capabilities: { ...capabilities, ...rest },
      });
      const passes = async (names) =>
        Boolean(
          await orRefusal(
            validatePlan(plan, {
              profile: { profile_version: 1, host_memory_bytes: 1, devices: [profileOf(GPU, only(names))] },
            }),
          ),
        );
      const offered = [...required, ...spare];
      expect([await passes(offered), await passes([...offered, changed])]).toEqual([true, true]);
      expect(await passes(offered.filter((name) => name !== changed))).toBe(!required.includes(changed));
    }),
    { seed: 4, numRuns: 200 },
  );
});

it.each([
  ["cpu and reference", [CPU, CPU, REFERENCE], runs(10, 60)],
  ["webgpu and auto", [WEBGPU, WEBGPU, { backend: "auto", device: "fastest" }], runs(3, 12)],
])(
  "every generated plan that validates for a tiny model runs within its budgets, on %s",
  async (_, devices, numRuns) => {
    const { prompt } = EXPECTED["llama-tied"];
    let refused = 0;
    await fc.assert(
      fc.asyncProperty(runnablePlan(devices), async (document) => {
        const validated = await orRefusal(validatePlan(planOf(document), { model: modelPath("llama-tied") }));
        if (!validated) refused++;
        fc.pre(validated !== undefined);
        const { memory, device, plan, model } = await explain(validated);
        const session = await openSession(validated);
        const {
          tokens,
          stats,
          activations = {},
        } = await session.generate(prompt.slice(0, Math.min(20, model.context_tokens - 1)), { maxTokens: 3 }).result;
        await session.dispose();
        expect(device).toMatchObject(session.device);
        expect([tokens.length > 0, stats.device_peak_bytes, new Set(Object.keys(activations))]).toEqual([
          true,
          memory.device_bytes,
          new Set(plan.inspect),
        ]);
        expect(stats.device_peak_bytes).toBeLessThanOrEqual(plan.limits?.device_memory_bytes ?? Infinity);
        expect(memory.host_bytes).toBeLessThanOrEqual(plan.limits?.host_memory_bytes ?? Infinity);
      }),
      { seed: 5, numRuns, endOnFailure: true },
    );
    expect(refused).toBeGreaterThan(0);
  },
);

/** A file that is cut short, or has a few bytes put over its own. */
const damage = fc
  .tuple(fc.nat(), fc.constantFrom(undefined, "", "9", '"', "x", "{%", "}", " "))
  .map(([pick, put]) => (bytes) => {
    const at = pick % bytes.length;
    return put === undefined
      ? bytes.subarray(0, at)
      : Buffer.concat([bytes.subarray(0, at), Buffer.from(put), bytes.subarray(at + 1)]);
  });

it("a model with a damaged tokenizer or template either is refused, or chats", async () => {
  const files = fc.constantFrom("tokenizer.json", "tokenizer_config.json", "chat_template.jinja");
  const outcomes = { refused: 0, ran: 0 };
  await fc.assert(
    fc.asyncProperty(files, damage, async (file, edit) => {
      const model = editedModel("llama-tied", { [file]: edit });
      const validated = await orRefusal(validatePlan(planOf({ schema_version: 4, device: REFERENCE, model })));
      if (!validated || validated.diagnostics.length > 0) return void outcomes.refused++;
      const session = await openSession(validated);
      const { tokens } = await session.chat([{ role: "user", content: "the fox" }], { maxTokens: 1, ignoreEos: true })
        .result;
      await session.dispose();
      expect(tokens).toHaveLength(1);
      outcomes.ran++;
    }),
    { seed: 6, numRuns: runs(80, 600), endOnFailure: true },
  );
  expect(Math.min(outcomes.refused, outcomes.ran)).toBeGreaterThan(10);
});

it("a plan that validates for a machine with shared memory fits it, and for a browser, writes no file", async () => {
  const GPU = { backend: "webgpu", device: "gpu:0" };
  const cache = fc.option(fc.constant({ directory: "prepared", max_bytes: 2 ** 20 }), { nil: undefined, freq: 2 });
  const machine = fc.record({
    runtime: fc.constantFrom("node", "browser"),
    host_memory_bytes: fc.integer({ min: 2e5, max: 2e6 }),
  });
  const outcomes = { true: 0, false: 0 };
  await fc.assert(
    fc.asyncProperty(runnablePlan([GPU]), cache, machine, async (document, prepared_checkpoint_cache, keys) => {
      const plan = planOf({ ...document, prepared_checkpoint_cache, model: modelPath("llama-tied") });
      const under = (shared_memory, own) =>
        orRefusal(
          validatePlan(plan, { profile: { profile_version: 1, ...own, devices: [profileOf(GPU, { shared_memory })] } }),
        );
      const unlimited = await under(false, { host_memory_bytes: 2 ** 40 });
      fc.pre(unlimited !== undefined);
      const { device_bytes, host_bytes } = (await explain(unlimited)).memory;
      const fits =
        device_bytes + host_bytes <= keys.host_memory_bytes &&
        !(keys.runtime === "browser" && prepared_checkpoint_cache);
      expect((await under(true, keys)) !== undefined).toBe(fits);
      outcomes[fits]++;
    }),
    { seed: 7, numRuns: runs(30, 200), endOnFailure: true },
  );
  expect(Math.min(outcomes.true, outcomes.false)).toBeGreaterThan(3);
});
