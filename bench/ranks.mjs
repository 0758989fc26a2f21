// Two one-thread cpu ranks against one, in one process and under MPI.
//
//   node bench/ranks.mjs [ROUNDS]
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { MPIEXEC } from "../tests/support/mpi.mjs";
import { benchModel } from "./models.mjs";

const ROUNDS = Number(process.argv[2] ?? 3);
const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const MPI = [...MPIEXEC, "-n", "2"];
const CASES = [
  ["One rank", {}, []],
  ["Tensor 2, one process", { tensor: 2 }, []],
  ["Tensor 2, MPI", { tensor: 2 }, MPI],
  ["Pipeline 2, MPI", { pipeline: 2 }, MPI],
];

function measure(model, topology, launcher) {
  const plan = here("models/ranks.json");
  const limits = { threads: 1, context_tokens: 256, prefill_chunk_tokens: 16 };
  writeFileSync(
    plan,
    JSON.stringify({ schema_version: 4, model, device: { backend: "cpu", device: "cpu:0" }, topology, limits }),
  );
  const flags = ["--prompt-tokens", "64", "--max-tokens", "32", "--runs", model.includes("135M") ? "7" : "1", "--json"];
  const [command, ...args] = [...launcher, process.execPath, here("../dist/bin/planrun.js"), "bench", plan, ...flags];
  const { stats } = JSON.parse(execFileSync(command, args));
  return [stats.decode_tokens_per_second, stats.prefill_tokens_per_second];
}

console.log("| Model | Ranks | Decode, tokens/s | Of one rank | Prefill | Of one rank |\n|---|---|--:|--:|--:|--:|");
for (const name of ["135M-Q4_0", "1B-Q4_K_M"]) {
  const model = await benchModel(name);
  const rounds = Array.from({ length: ROUNDS }, () =>
    CASES.map(([, topology, launcher]) => measure(model, topology, launcher)),
  );
  for (const [index, [label]] of CASES.entries()) {
    const cells = [0, 1].flatMap((phase) => [
      median(rounds.map((round) => round[index][phase])).toFixed(1),
      median(rounds.map((round) => round[index][phase] / round[0][phase])).toFixed(2),
    ]);
    console.log(`| ${[name, label, ...cells].join(" | ")} |`);
  }
}
