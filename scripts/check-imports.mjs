// Fails if a folder of src/ imports one that is listed after it, or if the core uses Node.
//
//   node scripts/check-imports.mjs [SRC]
import { readdirSync, readFileSync } from "node:fs";
import { isBuiltin } from "node:module";
import { dirname, join, sep } from "node:path";
import { fileURLToPath } from "node:url";

const LAYERS = ["host", "plan", "graph", "models", "kernels", "planner", "validate", "engine", "browser", "node"];
const NODE_PACKAGES = ["webgpu", "koffi", "commander", "prom-client"];

const root = process.argv[2] ?? fileURLToPath(new URL("../src", import.meta.url));
const layerOf = (file) => LAYERS.indexOf(file.split(sep)[0]);

function* faultsOf(file) {
  const text = readFileSync(join(root, file), "utf8");
  const isCore = LAYERS[layerOf(file)] !== "node";
  if (layerOf(file) < 0) yield "is in no known folder";
  if (isCore && /\bprocess\.[a-z]|\bBuffer\.[a-z]/.test(text)) yield "uses a Node global";
  for (const [, name] of text.matchAll(/(?:\bfrom |\bimport ?\(?)"([^"]+)"/g)) {
    if (name.startsWith(".") && layerOf(join(dirname(file), name)) > layerOf(file))
      yield `imports ${name}, from a later folder`;
    if (isCore && (isBuiltin(name) || NODE_PACKAGES.includes(name))) yield `imports ${name}, which only src/node may`;
  }
}

for (const file of readdirSync(root, { recursive: true }).filter((name) => name.endsWith(".ts"))) {
  for (const fault of faultsOf(file)) {
    console.error(`src/${file} ${fault}`);
    process.exitCode = 1;
  }
}
