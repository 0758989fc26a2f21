import { expect, it } from "vitest";
import { candidatesFor } from "../../src/engine/tuning/candidates.js";
import { HARDWARE_GEOMETRIES } from "../../src/planner/geometries.js";
import { EXPECTED, editedModel, GREEDY, withGeometries, withKeys, withModel } from "../support/models.js";
import { relativeError } from "../support/numbers.js";

const model = editedModel("llama-tied", { "config.json": withKeys({ max_position_embeddings: 1024 }) });
const { prompt, transformed } = EXPECTED["llama-tied"];
const { transformation, logits } = transformed[1];

const ROUNDS = ["gpu:0", "software:0"].flatMap((device) => {
  const candidates = candidatesFor({ backend: "webgpu", device });
  const inRound = (phase, round) =>
    Object.fromEntries(
      Object.entries(candidates[phase]).map(([part, values]) => [
        part,
        values[round] ?? HARDWARE_GEOMETRIES[phase][part],
      ]),
    );
  return candidates.decode.linear.map((_, round) => [
    round,
    device,
    { prefill: inRound("prefill", round), decode: inRound("decode", round) },
  ]);
});

it.each(ROUNDS)("tune's candidates of round %i for %s are right on webgpu", (_, __, geometries) => {
  return withModel(model, { ...withGeometries(geometries), weight_transformation: transformation }, async (session) => {
    const run = (tokens, maxTokens, reuse) =>
      session.generate(tokens, { ...GREEDY, maxTokens, logits: true, reuse }).result;
    const first = await run(prompt, 4, "none");
    expect(relativeError(first.logits, logits)).toBeLessThan(5e-2);
    const all = [...prompt, ...first.tokens];
    expect(relativeError((await run(all, 1, "all")).logits, (await run(all, 1, "none")).logits)).toBeLessThan(5e-2);
  });
});
