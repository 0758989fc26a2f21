import { expect, it } from "vitest";
import { CPU, WEBGPU } from "./support/devices.js";
import { THOROUGH } from "./support/effort.js";
import { familyPath } from "./support/families.js";
import { checkpoint, PROMPT, ROUTED, withLoaded } from "./support/residency.js";
import { watchedHost } from "./support/watched-host.js";

const CALLS = Array.from({ length: 10 }, (_, call) => [
  PROMPT.slice(call % 3, 4 + 2 * call),
  {
    temperature: call % 2,
    seed: call,
    repetitionPenalty: 1 + (call % 3) / 4,
    maxTokens: 6 + call,
    ignoreEos: true,
    logits: call === 4,
  },
]);

async function answer(session, [prompt, options]) {
  const { tokens, logits, record } = await session.generate(prompt, options).result;
  return { tokens, logits, checksums: record.logits.checksums };
}

it.each([
  ["recurrent state", familyPath("qwen3_5_text"), { device: CPU }],
  [
    "a window, and a drafter",
    familyPath("mistral"),
    { device: CPU },
    { drafting: { mode: "external", model: familyPath("mistral"), max_draft_tokens: 2 } },
  ],
  ["cached experts", checkpoint(ROUTED), { device: CPU }, { expert_cache: { device_budget_bytes: 40_000 } }],
  ...(THOROUGH ? [["recurrent state on webgpu", familyPath("qwen3_5_text"), { device: WEBGPU }]] : []),
])(
  "with %s, each of ten calls at once gets the bits that it gets alone, in fewer steps",
  async (_, model, keys, more) => {
    const run = (changes) =>
      withLoaded(model, { ...keys, ...changes }, async (session) => [
        await Promise.all(CALLS.map((call) => answer(session, call))),
        session.counters.submits,
      ]);
    const [[alone], [, apart], [together, shared]] = [
      await run({}),
      await run(more),
      await run({ ...more, limits: { batch: 4 } }),
    ];
    expect(together).toEqual(alone);
    expect(shared).toBeLessThan(0.75 * apart);
  },
);

it("a prompt goes to the slot that holds its start, and an aborted call gives its slot back", () =>
  withLoaded(familyPath("llama"), { limits: { batch: 2 } }, async (session) => {
    const cached = async (prompt) =>
      (await session.generate(prompt, { maxTokens: 2 }).result).stats.cached_prompt_tokens;
    const other = PROMPT.toReversed();
    expect([await cached(PROMPT), await cached(other), await cached(PROMPT), await cached(other)]).toEqual([
      0, 0, 20, 20,
    ]);
    for (let call = 0; call < 5; call++)
      await session
        .generate(PROMPT, { ignoreEos: true, signal: AbortSignal.timeout(call) })
        .result.catch((error) => expect(error.name).toBe("TimeoutError"));
    expect(await Promise.all([cached(PROMPT), cached(PROMPT), cached(PROMPT)])).toHaveLength(3);
  }));

it("when a webgpu device is lost, all the calls on it move to the next, once", async () => {
  const { host, devices } = watchedHost();
  const model = familyPath("llama");
  const greedy = CALLS.slice(0, 3).map(([prompt]) => [prompt, { temperature: 0, maxTokens: 12, ignoreEos: true }]);
  const expected = await withLoaded(model, { device: CPU }, (session) =>
    Promise.all(greedy.map((call) => answer(session, call))),
  );
  const use = async (session) => {
    const replies = greedy.map((call) => session.generate(...call));
    let count = 0;
    for await (const _ of replies[2]) if (++count === 3) devices.at(-1).destroy();
    expect(await Promise.all(replies.map(async ({ result }) => (await result).tokens))).toEqual(
      expected.map(({ tokens }) => tokens),
    );
    expect([session.device, session.fallbacks.length]).toEqual([CPU, 1]);
  };
  await withLoaded(model, { device: WEBGPU, fallback: [CPU], limits: { batch: 3 } }, use, { host });
});
