import { existsSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

/** A path within the planrun package, whether this module runs from the source, from dist/ or from the bundle. */
export function packagePath(path: string): string {
  let folder = dirname(fileURLToPath(import.meta.url));
  while (!existsSync(join(folder, "package.json")) && dirname(folder) !== folder) folder = dirname(folder);
  return join(folder, path);
}

export const VERSION: string = JSON.parse(readFileSync(packagePath("package.json"), "utf8")).version;

/** The digest of the compiled code, which the build writes. */
export function buildId(): string {
  const path = packagePath("dist/build-id");
  return existsSync(path) ? readFileSync(path, "utf8") : "";
}
