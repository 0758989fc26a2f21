import { describe, expect, it } from "vitest";
import { resolveSettings } from "../src/engine/settings.js";
import { loadModel, openSession, planExecution, validatePlan } from "../src/node/index.js";
import { regionBytes } from "../src/planner/program.js";
import { CPU, DEVICES } from "./support/devices.js";
import {
  EXPECTED,
  editedModel,
  GREEDY,
  modelPath,
  planOf,
  scratchFile,
  withKeys,
  withModel,
} from "./support/models.js";

const model = modelPath("llama-tied");
const { prompt, greedy, messages, chat } = EXPECTED["llama-tied"];
const tokensOf = async (reply) => (await reply.result).tokens;

describe.each(DEVICES)("a session on $backend", (device) => {
  it("allocates exactly what was planned, and decodes with one submit a token and no allocation or compile", async () => {
    const validated = await validatePlan(planOf({ device }), { model });
    const session = await openSession(validated);
    const loaded = session.counters;
    await session.generate(prompt, { ...GREEDY, maxTokens: 1 }).result;
    const before = session.counters;
    const { stats } = await session.generate(prompt, { ...GREEDY, maxTokens: 11 }).result;
    const after = session.counters;
    await session.dispose();

    expect(stats.device_peak_bytes).toBe(regionBytes(planExecution(validated)));
    expect(stats.dispatches_per_token).toBeLessThanOrEqual(8 * 2 + 6);
    expect([after.submits - before.submits, after.bytesRead - before.bytesRead]).toEqual([11, 11 * 12]);
    expect(after.dispatches - before.dispatches).toBe(11 * stats.dispatches_per_token);
    expect([after.allocations, after.compiles]).toEqual([loaded.allocations, loaded.compiles]);
    expect(session.counters).toMatchObject({ liveBuffers: 0, liveBytes: 0 });
  });

  it("samples by its seed, whatever ran before", () =>
    withModel(model, { device }, async (session) => {
      const options = { temperature: 1, topK: 50, topP: 0.95, maxTokens: 12, ignoreEos: true, logits: true };
      const first = await session.generate(prompt, options).result;
      expect(await tokensOf(session.generate(prompt, { ...options, seed: 2 ** 32 + first.seed }))).not.toEqual(
        first.tokens,
      );
      const again = await session.generate(prompt, { ...options, seed: first.seed }).result;
      expect([again.tokens, again.logits]).toEqual([first.tokens, first.logits]);
      expect(again.stats.cached_prompt_tokens).toBe(prompt.length - 1);
    }));

  it("rejects an aborted reply with the reason, and goes on working", () =>
    withModel(model, { device }, async (session) => {
      const controller = new AbortController();
      const reason = new Error("enough");
      const reply = session.generate(prompt, { ...GREEDY, signal: controller.signal });
      const read = async () => {
        for await (const _ of reply) controller.abort(reason);
      };
      await expect(read()).rejects.toBe(reason);
      await expect(reply.result).rejects.toBe(reason);
      await expect(session.generate(prompt, { signal: controller.signal }).result).rejects.toBe(reason);
      expect(await tokensOf(session.generate(prompt, { ...GREEDY, maxTokens: greedy.length }))).toEqual(greedy);
    }));

  it("ends the calls under way when it is disposed", async () => {
    const session = await loadModel(planOf({ device }), { model });
    const replies = [session.generate(prompt, GREEDY), session.generate([3], GREEDY)];
    await replies[0][Symbol.asyncIterator]().next();
    await Promise.all([session.dispose(), session.dispose()]);
    for (const reply of [...replies, session.generate([3])])
      await expect(reply.result).rejects.toMatchObject({ code: "disposed" });
    expect(session.counters.liveBuffers).toBe(0);
  });
});

describe("replies", () => {
  it("stream chunks that add up to the result, and queue when they are concurrent", () =>
    withModel(model, {}, async (session) => {
      const replies = [prompt, [9, 8], prompt].map((tokens) =>
        session.generate(tokens, { ...GREEDY, maxTokens: greedy.length }),
      );
      const chunks = [];
      for await (const chunk of replies[2]) chunks.push(chunk);
      const result = await replies[0].result;
      expect(result).toMatchObject({ tokens: greedy, prompt_tokens: prompt, finish_reason: "length", fallbacks: [] });
      expect([chunks.map(({ token }) => token), chunks.map(({ text }) => text).join("")]).toEqual([
        greedy,
        result.text,
      ]);
    }));

  it("end when the reader leaves, at a stop string, and at the end of the context", () =>
    withModel(model, { limits: { context_tokens: 60 } }, async (session) => {
      const left = session.generate(prompt, GREEDY);
      for await (const _ of left) break;
      expect((await left.result).finish_reason).toBe("cancelled");
      const whole = await session.generate(prompt, GREEDY).result;
      expect([whole.tokens.length, whole.finish_reason]).toEqual([60 - prompt.length, "length"]);
      const stop = whole.text.slice(4).match(/[ -~]/)[0];
      expect(await session.generate(prompt, { ...GREEDY, stop }).result).toMatchObject({
        text: whole.text.split(stop)[0],
        finish_reason: "stop",
      });
    }));

  const end = greedy.find((token) => token !== greedy[0]);
  it.each(["config.json", "generation_config.json"])("end at any end token of %s", (file) => {
    const edits = {
      [file]: file === "config.json" ? withKeys({ eos_token_id: end }) : JSON.stringify({ eos_token_id: [1, end] }),
    };
    return withModel(editedModel("llama-tied", edits), {}, async (session) => {
      expect(await session.generate(prompt).result).toMatchObject({
        tokens: greedy.slice(0, greedy.indexOf(end) + 1),
        finish_reason: "stop",
      });
    });
  });

  it("end at the token that the template closes a turn with", () =>
    withModel(model, { device: CPU }, async (session) => {
      const results = await Promise.all(
        Array.from({ length: 8 }, (_, seed) => session.chat(messages, { temperature: 100, seed }).result),
      );
      expect(results.filter(({ tokens }) => tokens.slice(0, -1).includes(3))).toEqual([]);
      expect(results.filter(({ tokens }) => tokens.at(-1) === 3)).not.toEqual([]);
    }));

  it("keep the state of earlier turns", () =>
    withModel(model, {}, async (session) => {
      const first = await session.generate(prompt, { ...GREEDY, maxTokens: 5 }).result;
      const next = (reuse) => session.generate([...prompt, ...first.tokens], { ...GREEDY, maxTokens: 5, reuse }).result;
      const results = [await next("all"), await next("prompt"), await next("none")];
      expect(results.map(({ stats }) => stats.cached_prompt_tokens)).toEqual([prompt.length + 4, prompt.length, 0]);
      for (const { tokens } of results) expect(tokens).toEqual(greedy.slice(5, 10));
    }));

  it("follow the plan's generation key", async () => {
    await withModel(model, { generation: { max_tokens: 2 } }, async (session) => {
      expect(await session.chat(messages).result).toMatchObject({ prompt_tokens: chat, tokens: { length: 2 } });
      expect(session.countTokens(messages)).toBe(chat.length);
    });
    const template = "{{ greeting }} {{ messages[-1].content }}";
    for (const chat_template of [template, scratchFile("own.jinja", template)]) {
      await withModel(
        model,
        { generation: { chat_template, template_variables: { greeting: "the plan" } } },
        async (session) => {
          const { prompt_tokens } = await session.chat([{ role: "user", content: "runs" }], { maxTokens: 1 }).result;
          expect(prompt_tokens).toEqual(EXPECTED["llama-tied"].texts[0].tokens.slice(1));
        },
      );
    }
  });

  it.each([
    ["token id 301 at position 1 is out of range", "input_invalid", (session) => session.generate([1, 301])],
    ["token id -1", "input_invalid", (session) => session.generate([-1])],
    ["token id 1.5", "input_invalid", (session) => session.generate([1.5])],
    ["the prompt is empty", "input_invalid", (session) => session.generate([])],
    ["160 tokens, and the context of 160", "context_exceeded", (session) => session.generate(new Int32Array(160))],
    ["more than 160 tokens", "context_exceeded", (session) => session.generate("x".repeat(5e7))],
    ["top_p must be at most 1", "input_invalid", (session) => session.generate([1], { topP: 2 })],
    ['unknown option "max_tokens"', "input_invalid", (session) => session.generate([1], { max_tokens: 2 })],
    ["messages must be a list", "input_invalid", (session) => session.chat([{ role: "user" }])],
  ])("are refused: %s", (says, code, call) =>
    withModel(model, {}, (session) =>
      expect(call(session).result).rejects.toMatchObject({ code, message: expect.stringContaining(says) }),
    ),
  );
});

it("takes settings from the call, then the plan, then the model", () => {
  const defaults = { samples: true, settings: { temperature: 0.6, top_k: 20, top_p: 0.9 }, endTokens: [] };
  expect(resolveSettings({ topK: 1 }, { top_k: 2, top_p: 0.5 }, defaults)).toMatchObject({
    temperature: 0.6,
    topK: 1,
    topP: 0.5,
  });
  expect(resolveSettings({}, {}, { ...defaults, samples: false }).temperature).toBe(0);
  expect(resolveSettings({}, { top_p: 0.5 }, { ...defaults, samples: false }).temperature).toBe(0.6);
});
