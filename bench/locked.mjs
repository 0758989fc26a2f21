// Times a whole `planrun generate` of one token, with and without --locked in turn, and prints medians and the rounds' median ratio.
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { median } from "../dist/engine/measure.js";
import { benchModel } from "./models.mjs";

const ROUNDS = 15;
const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const model = await benchModel("135M-Q4_0");
const cwd = mkdtempSync(join(tmpdir(), "planrun-bench-"));
writeFileSync(
  join(cwd, "plan.json"),
  JSON.stringify({ schema_version: 4, model, device: { backend: "cpu", device: "cpu:0" } }),
);

function milliseconds(...args) {
  const started = performance.now();
  execFileSync(process.execPath, [here("../dist/bin/planrun.js"), ...args], { cwd });
  return performance.now() - started;
}

milliseconds("pull", "plan.json");
const generate = (...flags) => milliseconds("generate", "plan.json", "--tokens", "1", "--max-tokens", "1", ...flags);
const rounds = Array.from({ length: ROUNDS }, () => [generate(), generate("--locked")]);
rmSync(cwd, { recursive: true });
const [plain, locked] = [0, 1].map((column) => median(rounds.map((round) => round[column])));
const ratio = median(rounds.map(([without, withLock]) => withLock / without));
console.log(
  `Start to first token: ${plain.toFixed(0)} ms unlocked, ${locked.toFixed(0)} ms locked, a ratio of ${ratio.toFixed(2)}.\n`,
);
