// Compiles src/ to dist/, from scratch so that no stale file is shipped, and bundles the command line and the library into dist/bin.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { chmodSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const root = fileURLToPath(new URL("..", import.meta.url));
const read = (...path) => readFileSync(join(root, ...path), "utf8");

rmSync(join(root, "dist"), { recursive: true, force: true });
const { status } = spawnSync(process.execPath, [join(root, "node_modules/typescript/bin/tsc")], {
  cwd: root,
  stdio: "inherit",
});
if (status !== 0) process.exit(1);

// Cached Programs are keyed by this, so that one version's builds never share them.
const modules = readdirSync(join(root, "dist"), { recursive: true }).filter((name) => name.endsWith(".js"));
const digest = modules.sort().reduce((hash, name) => hash.update(read("dist", name)), createHash("sha256"));
writeFileSync(join(root, "dist/build-id"), digest.digest("hex"));

// Finding and linking these packages' hundred-odd modules would take most of the time of `planrun validate`.
const BUNDLED = ["commander", "yaml", "zod", "@noble/hashes"];
await build({
  absWorkingDir: root,
  entryPoints: { planrun: "dist/node/cli/main.js", library: "dist/node/index.js" },
  outdir: "dist/bin",
  bundle: true,
  splitting: true,
  format: "esm",
  platform: "node",
  external: Object.keys(JSON.parse(read("package.json")).dependencies).filter((name) => !BUNDLED.includes(name)),
  // Two of them are CommonJS, and require Node's own modules.
  banner: {
    js: 'import { createRequire as requireFrom } from "node:module"; const require = requireFrom(import.meta.url);',
  },
});
writeFileSync(
  join(root, "dist/bin/LICENSES"),
  BUNDLED.map((name) => `${name}\n\n${read("node_modules", name, "LICENSE")}`).join("\n\n"),
);
chmodSync(join(root, "dist/bin/planrun.js"), 0o755);
