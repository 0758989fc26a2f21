// What drafting gains on real models, on cpu.
//
//   node bench/drafting.mjs [ROUNDS]
import { fileURLToPath } from "node:url";
import { ExecutionPlan, loadModel, validatePlan } from "../dist/bin/library.js";
import { median } from "../dist/engine/measure.js";

const ROUNDS = Number(process.argv[2] ?? 3);
const STORIES = [
  "The history of the printing press begins in",
  "To bake a loaf of bread at home, you will need",
  "The committee met on Tuesday to discuss the budget, and",
];
const PASSAGE =
  "The lighthouse stands on a rock at the mouth of the harbor. Its keeper climbs the stairs each evening to light the lamp, " +
  "and writes the weather in a book. Ships that pass in the night steer by its beam, and the town sleeps without fear of storms.";
const asked = (content) => [{ role: "user", content }];
const QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "How do I bake bread?"].map(
  asked,
);
const EDITS = [asked(`Rewrite this text with "her" in place of "its", and change nothing else:\n\n${PASSAGE}`)];

const GPT2 = ["openai-community/gpt2", "distilbert/distilgpt2"];
const SMOL = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"];

const planOf = (keys) =>
  ExecutionPlan.parse(
    JSON.stringify({
      schema_version: 4,
      device: { backend: "cpu", device: "cpu:0" },
      limits: { context_tokens: 256 },
      ...keys,
    }),
  );
const disk = (bytes) => ({
  mode: "dense_disk_stream",
  device_budget_bytes: bytes,
  host_budget_bytes: 0,
  host_lookahead: 0,
  background_queue: 0,
});
/** At the least budget, from a prepared cache. */
async function streamed(keys) {
  const least = await validatePlan(planOf({ model: keys.model, residency: disk(1) }), { model: true }).catch(
    ({ message }) => Number(/is (\d+) bytes/.exec(message)[1]),
  );
  const directory = fileURLToPath(new URL("models/drafting", import.meta.url));
  return { ...keys, residency: disk(least), prepared_checkpoint_cache: { directory, max_bytes: "2 GiB" } };
}
const pair = ([model, drafter], max_draft_tokens) => ({
  model,
  drafting: { mode: "external", model: drafter, max_draft_tokens },
});

const CASES = [
  ["SmolLM2 360M from the disk, by 135M", await streamed(pair(SMOL, 3)), QUESTIONS],
  ["SmolLM2 360M resident, by 135M", pair(SMOL, 2), QUESTIONS],
  ["gpt2 from the disk, by distilgpt2", await streamed(pair(GPT2, 2)), STORIES],
  ["gpt2 resident, by distilgpt2", pair(GPT2, 2), STORIES],
  [
    "SmolLM2 360M resident, by `prompt_lookup`, to copy and edit",
    { model: SMOL[0], drafting: { mode: "prompt_lookup", max_draft_tokens: 7 } },
    EDITS,
  ],
];

console.log("| Target and drafter | Draft | Accepted | Plain, tokens/s | Drafted | Gain |\n|---|--:|--:|--:|--:|--:|");
for (const [name, keys, prompts] of CASES) {
  const session = await loadModel(planOf(keys));
  const counts = { accepted: 0, proposed: 0 };
  const rate = async (draft) => {
    let seconds = 0;
    for (const prompt of prompts) {
      const { stats } = await session[Array.isArray(prompt) ? "chat" : "generate"](prompt, {
        temperature: 0,
        maxTokens: 41,
        ignoreEos: true,
        draft,
      }).result;
      seconds += 40 / stats.decode_tokens_per_second;
      for (const key of Object.keys(counts)) counts[key] += stats.draft[key];
    }
    return (40 * prompts.length) / seconds;
  };
  await rate(true);
  const rounds = [];
  while (rounds.length < ROUNDS) rounds.push([await rate(false), await rate(true)]);
  const [plain, drafted] = [0, 1].map((column) => median(rounds.map((round) => round[column])));
  const share = `${((100 * counts.accepted) / counts.proposed).toFixed(0)}%`;
  console.log(
    `| ${name} | ${keys.drafting.max_draft_tokens} | ${share} | ${plain.toFixed(1)} | ${drafted.toFixed(1)} | ${(drafted / plain).toFixed(2)} |`,
  );
  await session.dispose();
}
