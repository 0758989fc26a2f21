import { beforeEach, describe, expect, it, vi } from "vitest";
import real from "../fixtures/real.json";
import { planrun } from "../support/cli.js";
import { CPU, WEBGPU } from "../support/devices.js";
import { GREEDY, withModel } from "../support/models.js";

describe.each([
  ["webgpu", WEBGPU, ""],
  ["cpu", CPU, ""],
  ["cpu without relaxed SIMD", CPU, "0"],
])("on %s", (_, device, relaxed) => {
  beforeEach(() => void vi.stubEnv("PLANRUN_RELAXED_SIMD", relaxed));

  it.each(Object.entries(real.models))("%s gives transformers' 32 greedy tokens on three prompts", (model, requests) =>
    withModel(model, { device }, async (session) => {
      for (const { prompt, chat, ...expected } of requests) {
        const options = { ...GREEDY, maxTokens: 32 };
        const reply = chat
          ? session.chat([{ role: "user", content: chat }], options)
          : session.generate(prompt, options);
        expect(await reply.result).toMatchObject(expected);
      }
    }),
  );
});

it("the default plan answers a question", async () => {
  const { status, stdout } = await planrun([
    "generate",
    "plans/default.yaml",
    "--chat",
    "Why is the sky blue?",
    "--max-tokens",
    "32",
  ]);
  expect(status).toBe(0);
  expect(stdout).toContain("Rayleigh scattering");
});
