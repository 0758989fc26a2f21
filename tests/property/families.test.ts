import { readdirSync } from "node:fs";
import fc from "fast-check";
import { expect, it } from "vitest";
import { explain } from "../../src/advise/explain/explanation.js";
import { hasRoutedExperts } from "../../src/graph/blocks/model.js";
import { readModel } from "../../src/models/model.js";
import { nodeHost } from "../../src/node/host.js";
import { validatePlan } from "../../src/node/index.js";
import { CPU, REFERENCE } from "../support/devices.js";
import { runs, THOROUGH } from "../support/effort.js";
import { expectedOf, familyPath } from "../support/families.js";
import { GREEDY, planOf, withModel } from "../support/models.js";
import { relativeError } from "../support/numbers.js";
import { fromDisk, leastFor } from "../support/residency.js";

const { constant, constantFrom, record } = fc;
const upTo = (max) => fc.integer({ min: 1, max });

/** Every plan mode, together. The drafter is another model, so nearly all its drafts are rejected. */
function modes(file, hasExperts, leastBytes) {
  const ranks = record({ tensor: upTo(4), pipeline: upTo(3), expert: upTo(hasExperts ? 2 : 1) });
  const drafter = familyPath(file.startsWith("llama") ? "qwen2" : "llama");
  return fc.tuple(
    fc.oneof(record({ topology: ranks }), constant({}), ...(hasExperts ? [constant({ expert_device: CPU })] : [])),
    record({
      device: constantFrom(REFERENCE, ...(THOROUGH ? [CPU] : [])),
      residency: constantFrom(null, { mode: "layerwise_host", device_layer_window: 1 }, fromDisk(leastBytes)),
      expert_cache: hasExperts
        ? constantFrom(null, {}, { device_budget_bytes: 0, prefill_bank_bytes: 1 })
        : constant(null),
      drafting: constantFrom(
        null,
        ...[{ mode: "prompt_lookup" }, { mode: "external", model: drafter }].map((own) => ({
          ...own,
          max_draft_tokens: 3,
        })),
      ),
      compile: constantFrom({}, {}, { fusion: false }),
      limits: record({
        kv_dtype: constant("f32"),
        context_tokens: constant(60),
        prefill_chunk_tokens: constantFrom(5, 16),
        batch: upTo(2),
        kv_pool_tokens: constantFrom(null, 90),
      }),
    }),
  );
}

const FILES = readdirSync(familyPath("")).filter((file) => THOROUGH || !file.endsWith(".gguf"));

it.each(FILES)(
  "%s matches transformers under any plan, in the memory predicted, or is refused by name",
  async (file) => {
    const model = familyPath(file);
    const { prompt, logits, greedy } = expectedOf(file);
    const { graph } = await readModel(nodeHost, model, undefined, {});
    const property = fc.asyncProperty(
      modes(file, hasRoutedExperts(graph), await leastFor(model, { residency: fromDisk(1) })),
      async ([split, rest]) => {
        const keys = { ...split, ...rest };
        // Experts can only move to another device.
        fc.pre(keys.expert_device?.backend !== keys.device.backend);
        const validated = await validatePlan(planOf(keys), { model }).catch(({ diagnostics: [{ code, message }] }) => {
          expect(["split_invalid", "over_budget"], message).toContain(code);
        });
        fc.pre(validated !== undefined);
        const { ranks } = await explain(validated);
        await withModel(model, keys, async (session) => {
          const ask = (tokens) =>
            session.generate(tokens, { ...GREEDY, logits: true, maxTokens: greedy.length }).result;
          const [first] = await Promise.all([ask(prompt), ask(prompt.slice(0, 20))]);
          for (const reply of [first, await ask(prompt)]) {
            expect(relativeError(reply.logits, logits)).toBeLessThan(1e-4);
            expect(reply.tokens).toEqual(greedy);
          }
          expect(first.stats.device_peak_bytes).toBe(Math.max(...ranks.map((rank) => rank.device_bytes)));
        });
      },
    );
    await fc.assert(property, { seed: FILES.indexOf(file), numRuns: runs(2, 8), endOnFailure: true });
  },
);

it.each([
  ["gemma4_text", { pipeline: 3 }, /5 layers, of which 4 share KV caches and so need one stage/],
  ["olmo3", { tensor: 4 }, /layers.0.attention norms its 2 key heads together/],
  ["nemotron_h", { tensor: 4 }, /layers.0.attention has 2 groups of heads/],
])("%s under %j is refused by name", (family, topology, message) =>
  expect(validatePlan(planOf({ topology }), { model: familyPath(family) })).rejects.toThrow(message),
);
