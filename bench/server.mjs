// What batching and a reused prefix gain, through `planrun serve` on cpu.
//
//   node bench/server.mjs [ROUNDS]
import { writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { serve } from "../tests/support/server.mjs";
import { benchModel } from "./models.mjs";

const ROUNDS = Number(process.argv[2] ?? 3);
const [CLIENTS, NEW_TOKENS, PREFIX] = [8, 48, 1000];
/** In these models, a decoded token has this many times a prefilled one's multiply-adds, since it alone passes the head. */
const HEAD_FACTOR = 1 + (49152 * 576) / (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536));
let seed = 0;
const freshPrompt = (length) => Array.from({ length }, (_, at) => 300 + ((at === 0 ? ++seed : 7 * at) % 5000));

const HEADINGS = [
  ...["One client, tokens/s", "Eight", "Gain", "Of prefill's multiply-add rate"],
  ...["First token, ms", "Prefix reused", "Gain", "Eight at once, ms", "Prefix tokens that they prefilled"],
];
console.log(`| Model | ${HEADINGS.join(" | ")} |\n|---|${"--:|".repeat(HEADINGS.length)}`);
for (const [name, model] of [
  ["135M Q4_0", await benchModel("135M-Q4_0")],
  ["SmolLM2 135M, bf16", "HuggingFaceTB/SmolLM2-135M-Instruct"],
]) {
  const plan = fileURLToPath(new URL("models/server.json", import.meta.url));
  writeFileSync(
    plan,
    JSON.stringify({
      schema_version: 4,
      model,
      device: { backend: "cpu", device: "cpu:0" },
      limits: { batch: CLIENTS, context_tokens: 1100 },
    }),
  );
  const { client, stop } = await serve(plan);
  const complete = (prompts, max_tokens) =>
    Promise.all(
      prompts.map((prompt) =>
        client.completions.create({ model, prompt, max_tokens, temperature: 0, ignore_eos: true }),
      ),
    );
  const seconds = async (prompts, max_tokens) => {
    const started = performance.now();
    await complete(prompts, max_tokens);
    return (performance.now() - started) / 1000;
  };
  const rate = async (clients) =>
    (clients * NEW_TOKENS) /
    (await seconds(
      Array.from({ length: clients }, () => freshPrompt(4)),
      NEW_TOKENS,
    ));
  await rate(CLIENTS);
  const rounds = [];
  while (rounds.length < ROUNDS) {
    const [one, many, prefill] = [await rate(1), await rate(CLIENTS), 128 / (await seconds([freshPrompt(128)], 1))];
    const prefix = freshPrompt(PREFIX);
    const [cold, warm] = [
      await seconds([[...prefix, ...freshPrompt(10)]], 1),
      await seconds([[...prefix, ...freshPrompt(10)]], 1),
    ];
    const [shared, started] = [freshPrompt(PREFIX), performance.now()];
    const answers = await complete(
      Array.from({ length: CLIENTS }, () => [...shared, ...freshPrompt(10)]),
      1,
    );
    const together = [
      performance.now() - started,
      answers.reduce((sum, { usage }) => sum + PREFIX - usage.prompt_tokens_details.cached_tokens, 0),
    ];
    rounds.push([
      one,
      many,
      many / one,
      (HEAD_FACTOR * many) / prefill,
      1000 * cold,
      1000 * warm,
      cold / warm,
      ...together,
    ]);
  }
  console.log(
    `| ${name} | ${rounds[0].map((_, column) => median(rounds.map((round) => round[column])).toFixed(2)).join(" | ")} |`,
  );
  await stop();
}
