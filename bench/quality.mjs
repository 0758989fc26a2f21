// The perplexity of a real model under each weight_transformation, beside that of its float weights.
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const affine = (bits, group_size) => ({ mode: "affine", bits, group_size });
const TRANSFORMATIONS = [
  { mode: "preserve_checkpoint" },
  affine(8, 64),
  ...[8, 6, 5].map((bits) => affine(bits, 32)),
  ...[16, 32, 64].map((size) => affine(4, size)),
  { mode: "mx_fp4" },
  affine(3, 32),
  affine(2, 32),
];

const [model = "HuggingFaceTB/SmolLM2-135M-Instruct", text = "tests/fixtures/prose.txt"] = process.argv.slice(2);
const folder = mkdtempSync(join(tmpdir(), "planrun-quality-"));
const plan = join(folder, "plan.json");
let baseline;
console.log("| Transformation | Weights, MiB | Perplexity | Change |\n|---|--:|--:|--:|");
for (const weight_transformation of TRANSFORMATIONS) {
  writeFileSync(
    plan,
    JSON.stringify({ schema_version: 4, device: { backend: "cpu", device: "cpu:0" }, weight_transformation }),
  );
  const command = ["dist/bin/planrun.js", "perplexity", plan, "--model", model, "--text", text, "--json"];
  const { perplexity, device_weight_bytes } = JSON.parse(execFileSync(process.execPath, command));
  baseline ??= perplexity;
  const { mode, bits, group_size } = weight_transformation;
  const name = `\`${mode}\`${bits ? `, ${bits} bits, groups of ${group_size}` : ""}`;
  const change = (perplexity / baseline - 1).toLocaleString("en", {
    style: "percent",
    minimumFractionDigits: 1,
    signDisplay: "exceptZero",
  });
  console.log(`| ${name} | ${Math.round(device_weight_bytes / 2 ** 20)} | ${perplexity.toFixed(2)} | ${change} |`);
}
rmSync(folder, { recursive: true });
