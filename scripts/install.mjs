// Installs the dependencies if they are missing or older than the lock file, so that a fresh clone needs no other step.
import { spawnSync } from "node:child_process";
import { statSync } from "node:fs";
import { fileURLToPath } from "node:url";

const root = new URL("..", import.meta.url);
const changedAt = (path) => statSync(new URL(path, root), { throwIfNoEntry: false })?.mtimeMs ?? 0;

// npm writes the first of these a moment before the lock file when both change.
if (
  !changedAt("node_modules/typescript") ||
  changedAt("node_modules/.package-lock.json") + 5000 < changedAt("package-lock.json")
) {
  const { status } = spawnSync("npm ci --include=dev --ignore-scripts", {
    cwd: fileURLToPath(root),
    shell: true,
    stdio: ["ignore", 2, 2],
  });
  process.exitCode = status ?? 1;
}
