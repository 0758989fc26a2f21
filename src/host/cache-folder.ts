import type { Host } from "./host.js";

/** A writer that has not touched its file for this long was killed. */
const ABANDONED_MILLISECONDS = 10 * 60_000;

/**
 * Removes a cache's own files, whose names are a digest and `suffix`, until they take at most `most` bytes. Those used
 * longest ago go first, and those in `spared` never. A file that is being written is left to its writer.
 */
export function trimFolder(
  { cache, disk }: Host,
  folder: string,
  suffix: string,
  most: number,
  spared: ReadonlySet<string> = new Set(),
): void {
  if (!disk.exists(folder)) return;
  const own = new RegExp(`^[0-9a-f]{64}\\.${suffix}(\\..+\\.tmp)?$`);
  let total = 0;
  for (const { name, bytes, modified } of cache.list(folder).sort((a, b) => b.modified - a.modified)) {
    if (!own.test(name) || spared.has(name)) continue;
    total += bytes;
    if (name.endsWith(".tmp") ? Date.now() - modified > ABANDONED_MILLISECONDS : total > most)
      cache.remove(disk.resolve(folder, name));
  }
}
