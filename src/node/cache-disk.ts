import { mkdirSync, readdirSync, renameSync, rmSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import type { CacheDisk } from "../host/host.js";
import { temporaryBeside } from "./files.js";
import { planrunCacheFolder } from "./remote/settings.js";

export const nodeCacheDisk: CacheDisk = {
  folder: planrunCacheFolder,
  write(path, text) {
    const temporary = temporaryBeside(path);
    mkdirSync(dirname(path), { recursive: true });
    try {
      writeFileSync(temporary, text);
      renameSync(temporary, path);
    } finally {
      rmSync(temporary, { force: true });
    }
  },
  touch: (path) => utimesSync(path, new Date(), new Date()),
  list: (folder) =>
    readdirSync(folder).flatMap((name) => {
      // Another process may have removed it since.
      const found = statSync(join(folder, name), { throwIfNoEntry: false });
      return found?.isFile() ? [{ name, bytes: found.size, modified: found.mtimeMs }] : [];
    }),
  remove: (path) => rmSync(path, { force: true }),
};
