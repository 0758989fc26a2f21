// Writes src/models/text/unicode-tables.ts from the Unicode Character Database, as the @unicode packages on npm hold it.
// Usage: npm install --no-save @unicode/unicode-{8.0.0,9.0.0,15.1.0,16.0.0} && node scripts/unicode-tables.mjs
import { writeFileSync } from "node:fs";

const TABLES = {
  format8: "8.0.0/General_Category/Format",
  nonspacing8: "8.0.0/General_Category/Nonspacing_Mark",
  punctuation8: "8.0.0/General_Category/Punctuation",
  mark9: "9.0.0/General_Category/Mark",
  unassigned9: "9.0.0/General_Category/Unassigned",
  unassigned15: "15.1.0/General_Category/Unassigned",
  unassigned16: "16.0.0/General_Category/Unassigned",
};

const tables = {};
for (const [name, path] of Object.entries(TABLES)) {
  const { default: ranges } = await import(`@unicode/unicode-${path}/ranges.mjs`);
  const bounds = ranges.flatMap(({ begin, end }) => [begin, end]);
  tables[name] = bounds.map((bound, index) => (bound - (bounds[index - 1] ?? 0)).toString(36)).join(" ");
}
const entries = Object.entries(tables).map(
  ([name, text]) => `  ${name}: \`\n${text.replace(/(.{1,114})(?: |$)/g, "    $1\n")}  \`,\n`,
);
const head = `// Written by scripts/unicode-tables.mjs, from the Unicode Character Database (Unicode License V3).

/** By class and version: where each range starts and ends, as the step from the bound before it, in base 36. */`;
writeFileSync(
  new URL("../src/models/text/unicode-tables.ts", import.meta.url),
  `${head}\nexport const TABLES = {\n${entries.join("")}};\n`,
);
