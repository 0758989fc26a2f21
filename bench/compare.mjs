// Runs `planrun bench` and its peers in turn, and prints medians and ratios. An argument picks contests by title.
// Short runs vary a lot, so only ratios from one run of this script mean anything.
import { execFileSync } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { driversFolder } from "../dist/node/vulkan.js";

const [ROUNDS, PROMPT_TOKENS, NEW_TOKENS] = [9, "128", "32"];
const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const gguf = here("models/135m/model-Q4_0.gguf");

execFileSync("bash", [here("../scripts/install-drivers.sh"), "lavapipe"], { stdio: ["ignore", "ignore", "inherit"] });
if (!existsSync(gguf)) execFileSync(process.execPath, [here("make-model.mjs")]);
const manifests = join(driversFolder(), "lavapipe/share/vulkan/icd.d");
const env = {
  ...process.env,
  VK_DRIVER_FILES: join(manifests, readdirSync(manifests)[0]),
  LD_LIBRARY_PATH: join(driversFolder(), "lavapipe/lib"),
  // Without the first, llama.cpp passes over a software device; without the second, it stalls on one.
  GGML_VK_VISIBLE_DEVICES: "0",
  GGML_VK_DISABLE_COOPMAT: "1",
};
const json = (...args) => JSON.parse(execFileSync(process.execPath, args, { env, encoding: "utf8" }));

function planrun(plan) {
  const sizes = ["--prompt-tokens", PROMPT_TOKENS, "--max-tokens", NEW_TOKENS];
  const { stats, tokens } = json(
    here("../dist/bin/planrun.js"),
    "bench",
    here(plan),
    ...sizes,
    "--runs",
    "1",
    "--json",
  );
  return { tokens, prefill: stats.prefill_tokens_per_second, decode: stats.decode_tokens_per_second };
}

const llamaCpp = (backend) => json(here("llama-cpp.mjs"), gguf, backend, PROMPT_TOKENS, NEW_TOKENS);

const CONTESTS = [
  [
    "WebAssembly against native code",
    ["planrun cpu", () => planrun("plans/cpu.yaml")],
    ["llama.cpp", () => llamaCpp("cpu")],
  ],
  [
    "Threads",
    ["planrun cpu", () => planrun("plans/cpu.yaml")],
    ["one thread", () => planrun("plans/cpu-one-thread.yaml")],
  ],
  [
    "lavapipe, a software adapter",
    ["planrun webgpu", () => planrun("plans/lavapipe.yaml")],
    ["llama.cpp Vulkan", () => llamaCpp("vulkan")],
  ],
].filter(([title]) => title.includes(process.argv[2] ?? ""));

console.log(
  `${cpus().length} x ${cpus()[0].model}; 135M shape, 4 bits; ${PROMPT_TOKENS} + ${NEW_TOKENS} tokens; ${ROUNDS} rounds`,
);
for (const [title, [name, ours], [peerName, peer]] of CONTESTS) {
  const rounds = Array.from({ length: ROUNDS }, () => [ours(), peer()]);
  console.log(`\n${title}\n\n| tokens/s | ${name} | ${peerName} | ratio |\n|---|--:|--:|--:|`);
  for (const phase of ["prefill", "decode"]) {
    const sides = [0, 1].map((side) => rounds.map((round) => round[side][phase]));
    const cells = sides.map(
      (rates) => `${median(rates).toFixed(1)} (${Math.min(...rates).toFixed(1)} to ${Math.max(...rates).toFixed(1)})`,
    );
    console.log(`| ${phase} | ${cells.join(" | ")} | ${(median(sides[0]) / median(sides[1])).toFixed(2)} |`);
  }
  const [own, theirs] = rounds[0].map(({ tokens }) => tokens);
  const parting = own.findIndex((token, index) => token !== theirs[index]);
  console.log(`\nThe first ${parting < 0 ? own.length : parting} of ${own.length} greedy tokens agree.`);
  if (parting === 0) throw new Error("the engines disagree from the first token, so they are not doing the same work");
}
