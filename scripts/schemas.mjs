// Writes schemas/ from the zod schemas. With --check it writes nothing, and fails if the files differ.
import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { zodToJsonSchema } from "zod-to-json-schema";
import { profileSchema } from "../dist/host/profile.js";
import { planSchema } from "../dist/plan/schema.js";

for (const [name, schema] of Object.entries({ plan: planSchema, profile: profileSchema })) {
  const path = fileURLToPath(new URL(`../schemas/${name}.schema.json`, import.meta.url));
  const text = `${JSON.stringify({ title: `planrun ${name}`, ...zodToJsonSchema(schema, { $refStrategy: "none" }) }, null, 2)}\n`;
  if (!process.argv.includes("--check")) {
    writeFileSync(`${path}.tmp`, text);
    renameSync(`${path}.tmp`, path);
  } else if (!existsSync(path) || readFileSync(path, "utf8") !== text) {
    console.error(`${path} is out of date: run npm run schemas`);
    process.exitCode = 1;
  }
}
