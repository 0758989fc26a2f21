import { execFileSync } from "node:child_process";
import { resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { expect, it } from "vitest";
import { CPU } from "../support/devices.js";
import { planText, scratchFolder, scratchTree, withModel } from "../support/models.js";

const run = (cwd, command, ...args) =>
  execFileSync(command, args, { cwd, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] });

function tarball() {
  const folder = scratchFolder();
  // The build is there already, and other tests are using it.
  return resolve(folder, run(".", "npm", "pack", "--silent", "--ignore-scripts", "--pack-destination", folder).trim());
}

const MAIN = `import { loadModel } from "planrun";
import schema from "planrun/schemas/plan.schema.json" with { type: "json" };
const model = await loadModel("plan.json");
const { text } = await model.generate("schema_version", { maxTokens: 8, temperature: 0 }).result;
const json = await model.generate("x", { jsonSchema: { const: [1] } }).result;
await model.dispose();
console.log(JSON.stringify([text, JSON.parse(json.text), typeof schema]));
`;

it.each([
  ["the packed tarball", tarball],
  ["the repository's last commit, by a git URL", () => `git+${pathToFileURL(resolve("."))}`],
])("%s installs into an empty folder, and generates from the command line and from typed code", async (_, source) => {
  const folder = scratchTree({
    "package.json": '{ "type": "module" }',
    "plan.json": planText({
      device: CPU,
      model: "./node_modules/planrun/examples/plan-writer",
      limits: { threads: 2 },
    }),
    "main.ts": MAIN,
  });
  run(folder, "npm", "install", "--no-audit", "--no-fund", source());
  const flags = ["--prompt", "schema_version", "--max-tokens", "8", "--temperature", "0", "--json"];
  const { text } = JSON.parse(run(folder, "npx", "--no", "planrun", "generate", "plan.json", ...flags));
  expect(text).toBe(
    await withModel(
      "examples/plan-writer",
      { device: CPU },
      async (session) => (await session.generate("schema_version", { maxTokens: 8, temperature: 0 }).result).text,
    ),
  );
  run(folder, resolve("node_modules/.bin/tsc"), "main.ts", "--strict", "--module", "nodenext", "--target", "es2023");
  expect(JSON.parse(run(folder, process.execPath, "--no-warnings", "main.js"))).toEqual([text, [1], "object"]);
});
