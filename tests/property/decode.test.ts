import fc from "fast-check";
import { describe, expect, it, vi } from "vitest";
import { Sequence } from "../../src/engine/kv/sequence.js";
import { GREEDY } from "../../src/engine/settings.js";
import { readModel } from "../../src/models/model.js";
import { nodeHost } from "../../src/node/host.js";
import { CompilePipeline } from "../../src/planner/pipeline.js";
import { linkPrograms } from "../../src/planner/program.js";
import { retentionOf } from "../../src/planner/retention.js";
import { targetOf } from "../../src/planner/target.js";
import { BACKEND_ENGINES, CPU_ENGINES, REFERENCE_ENGINE, withProgram } from "../support/devices.js";
import { runs } from "../support/effort.js";
import { EXPECTED, modelPath } from "../support/models.js";
import { relativeError } from "../support/numbers.js";

const CHUNK = 8;

/** Two sequences in one Program, compiled with whatever the test wants changed. */
async function withSequences({ profile }, name, { window, ring = window, target }, use) {
  const { graph, params } = await readModel(nodeHost, modelPath(name), undefined, {});
  const blocks = graph.blocks.map((block) =>
    block.kind === "attention" ? { ...block, state: { ...block.state, window } } : block,
  );
  const pipeline = new CompilePipeline({ ...targetOf(profile), ...target });
  const bounds = { contextTokens: 48, maxRows: ring ? CHUNK : 48 };
  const template = pipeline.compileHir({ ...graph, blocks }, { ...bounds, sequences: 2, kvFormat: "f32" });
  const retention = retentionOf({ ...graph, blocks }, bounds);
  const variant = (phase, rows) =>
    pipeline.specializeLir(template, { phase, dims: { rows, outputs: 1 }, runtime: ["rows", "outputs"] });
  const program = linkPrograms([variant("prefill", CHUNK), variant("decode", 1)]);
  return withProgram(profile, program, params, (executor) =>
    use([0, 1].map((slot) => new Sequence(executor, retention, { slot, kvFormat: "f32" }))),
  );
}

/** The logits after `tokens`, of which those from `decodeFrom` on go in one at a time. */
async function feed(sequence, tokens, { chunk = CHUNK, decodeFrom = tokens.length } = {}) {
  let choice;
  sequence.truncateFor(tokens, "none");
  for (let start = 0; start < decodeFrom; start += chunk)
    choice = await sequence.step("prefill", tokens.slice(start, Math.min(start + chunk, decodeFrom)), GREEDY, {
      logits: true,
    });
  for (const token of tokens.slice(decodeFrom))
    choice = await sequence.step("decode", [token], GREEDY, { logits: true });
  return choice.logits;
}

describe.each(BACKEND_ENGINES)("on $name", (engine) => {
  it.each(Object.keys(EXPECTED))("cached decode of %s equals full prefill, whose chunks change no bit", (name) =>
    withSequences(engine, name, {}, ([first, second]) =>
      fc.assert(
        fc.asyncProperty(
          fc.array(fc.nat(130), { minLength: 2, maxLength: 48, size: "max" }),
          fc.nat(),
          fc.integer({ min: 1, max: CHUNK }),
          async (tokens, cut, chunk) => {
            const whole = await feed(first, tokens);
            expect(await feed(second, tokens, { chunk })).toEqual(whole);
            expect(relativeError(await feed(second, tokens, { decodeFrom: cut % tokens.length }), whole)).toBeLessThan(
              2e-5,
            );
          },
        ),
        { seed: 6, numRuns: runs(2, 8) },
      ),
    ),
  );

  const { prompt } = EXPECTED["llama-tied"];
  const run = (changes, on = engine) =>
    withSequences(on, "llama-tied", changes, ([sequence]) => feed(sequence, prompt, { decodeFrom: 38 }));

  it("a model whose embedding is above the binding limit gives the same logits", async () => {
    expect(relativeError(await run({ target: { regionBytes: 18432 } }), EXPECTED["llama-tied"].logits)).toBeLessThan(
      5e-5,
    );
  });

  it("a window's ring gives what a full cache with that window does", async () => {
    const full = await run({ window: 5, ring: false }, REFERENCE_ENGINE);
    expect(relativeError(await run({ window: 5 }), full)).toBeLessThan(2e-5);
    expect(relativeError(full, EXPECTED["llama-tied"].logits)).toBeGreaterThan(0.1);
  });
});

it.each(CPU_ENGINES.filter(({ phase }) => phase === "prefill"))(
  "a model spread over several memories gives the same bits on $name",
  async (engine) => {
    const { prompt } = EXPECTED["llama-tied"];
    const run = (limits) =>
      withSequences(
        { profile: { ...engine.profile, limits } },
        "llama-tied",
        { target: { regionBytes: 18432 } },
        ([sequence]) => feed(sequence, prompt, { decodeFrom: 38 }),
      );
    const memories = vi.spyOn(WebAssembly.Memory.prototype, "grow");
    const spread = await run({ maxMemorySize: 2 ** 17 });
    expect(new Set(memories.mock.contexts).size).toBeGreaterThan(3);
    expect(spread).toEqual(await run({}));
  },
);
