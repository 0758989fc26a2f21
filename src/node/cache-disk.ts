import { mkdirSync, readdirSync, renameSync, rmSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { CacheDisk } from "../host/host.js";
import { openFileSource } from "./file-source.js";
import { publish, replaceAtomically, temporaryBeside } from "./files.js";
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
  create: (path, bytes, fill) =>
    replaceAtomically(
      path,
      async (temporary) => {
        const file = await open(temporary, "w+");
        try {
          await file.truncate(bytes);
          await fill({
            async write(offset, data) {
              for (let done = 0; done < data.length; )
                done += (await file.write(data, done, data.length - done, offset + done)).bytesWritten;
            },
            read: async (offset, target) => void (await file.read(target, 0, target.length, offset)),
          });
          await file.sync();
        } finally {
          await file.close();
        }
      },
      (temporary) => publish(temporary, path, bytes),
    ),
  open: (path) => openFileSource(path, path, { mayBeTouched: true }),
  touch: (path) => utimesSync(path, new Date(), new Date()),
  list: (folder) =>
    readdirSync(folder).flatMap((name) => {
      // Another process may have removed it since.
      const found = statSync(join(folder, name), { throwIfNoEntry: false });
      return found?.isFile() ? [{ name, bytes: found.size, modified: found.mtimeMs }] : [];
    }),
  remove: (path) => rmSync(path, { force: true }),
};
