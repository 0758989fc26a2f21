import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

/** The one that CHROMIUM names, or else the one on the PATH. */
export function chromiumPath() {
  const onPath = process.env.PATH.split(delimiter).flatMap((folder) =>
    ["chromium", "google-chrome"].map((name) => join(folder, name)),
  );
  const path = process.env.CHROMIUM ?? onPath.find(existsSync);
  if (!path) throw new Error("this needs Chromium: put it on the PATH, or set CHROMIUM");
  return path;
}
