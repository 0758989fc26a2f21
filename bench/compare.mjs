// Runs planrun and a peer in turn on the same GGUF file, each round in fresh processes, and prints medians and ratios.
// Short runs vary a lot, so only ratios from one run of this script mean anything.
//
//   node bench/compare.mjs [PATTERN of the contests' titles] [ROUNDS]
import { execFileSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { driversFolder } from "../dist/node/vulkan.js";
import { benchModel } from "./models.mjs";

const CONTESTS = [
  { device: "cpu", model: "135M-Q4_0", peer: "llama-cpp", depth: 2048, rounds: 7 },
  { device: "cpu", model: "135M-Q8_0", peer: "llama-cpp", depth: 0, rounds: 7 },
  { device: "cpu", model: "1B-Q4_K_M", peer: "llama-cpp", depth: 0, rounds: 5 },
  { device: "lavapipe", model: "135M-Q4_0", peer: "llama-cpp", depth: 0, rounds: 3 },
  { device: "lavapipe", model: "135M-Q4_0", peer: "llama-cpp", depth: 2048, rounds: 1 },
  { device: "cpu", model: "135M-Q4_0", peer: "wllama", depth: 0, rounds: 3 },
];

const FIGURES = {
  "Decode, tokens/s": (run) => run.decode,
  "Prefill, tokens/s": (run) => run.prefill,
  "Decode at depth 2,048, tokens/s": (run) => run.deepDecode,
  "Share of decode speed kept there": (run) => run.deepDecode / run.decode,
  "Prefill of 2,048, tokens/s": (run) => run.deepPrefill,
  "Start to first token, ms": (run) => run.firstToken,
  "Peak memory, MiB": (run) => run.peak,
};

const here = (path) => fileURLToPath(new URL(path, import.meta.url));

function lavapipeEnvironment() {
  execFileSync("bash", [here("../scripts/install-drivers.sh"), "lavapipe"], { stdio: "ignore" });
  const manifests = join(driversFolder(), "lavapipe/share/vulkan/icd.d");
  return {
    VK_DRIVER_FILES: join(manifests, readdirSync(manifests)[0]),
    LD_LIBRARY_PATH: join(driversFolder(), "lavapipe/lib"),
    // Without the first, llama.cpp passes over a software device; without the second, it stalls on one.
    GGML_VK_VISIBLE_DEVICES: "0",
    GGML_VK_DISABLE_COOPMAT: "1",
  };
}

const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const spread = (values) =>
  `${rounded(median(values))} (${rounded(Math.min(...values))} to ${rounded(Math.max(...values))})`;

function report(peer, rounds) {
  console.log(`| | planrun | ${peer} | Ratio |\n|---|--:|--:|--:|`);
  for (const [name, figure] of Object.entries(FIGURES)) {
    const [own, theirs] = [0, 1].map((side) => rounds.map((round) => figure(round[side])));
    const ratio = median(own.map((value, round) => value / theirs[round]));
    if (Number.isFinite(ratio)) console.log(`| ${name} | ${spread(own)} | ${spread(theirs)} | ${ratio.toFixed(2)} |`);
  }
  // A random model's likeliest tokens are close together, and each engine rounds activations in its own way.
  const [own, theirs] = rounds[0];
  if (!own.likeliest.includes(theirs.tokens[0]))
    throw new Error(
      "the peer's first token is not among planrun's three likeliest, so they are not doing the same work",
    );
  const parting = own.tokens.findIndex((token, index) => token !== theirs.tokens[index]);
  console.log(`\nThe first ${parting < 0 ? own.tokens.length : parting} of ${own.tokens.length} greedy tokens agree.`);
}

console.log(`${cpus().length} x ${cpus()[0].model}, Node ${process.versions.node}`);
for (const { device, model, peer, depth, rounds } of CONTESTS) {
  const title = `${device === "cpu" ? "cpu" : "webgpu on lavapipe, a software adapter"}, ${model}, against ${peer}${depth ? ", with depth" : ""}`;
  if (!new RegExp(process.argv[2] ?? "").test(title)) continue;
  const args = [await benchModel(model), device, String(depth)];
  const env = { ...process.env, ...(device === "lavapipe" && lavapipeEnvironment()) };
  const run = (engine) => JSON.parse(execFileSync(process.execPath, [here(`engines/${engine}.mjs`), ...args], { env }));
  const length = Number(process.argv[3] ?? rounds);
  console.log(`\n${title}; ${length} rounds\n`);
  report(
    peer,
    Array.from({ length }, () => [run("planrun"), run(peer)]),
  );
}
