import { createRequire } from "node:module";

const [MADV_HUGEPAGE, MADV_POPULATE_WRITE] = [14, 23];
/** The largest base page that Linux has. A WebAssembly memory starts on one. */
const PAGE = 2 ** 16;
/** Below this, loading koffi costs more than huge pages save. */
const LEAST_BYTES = 2 ** 24;

/** Most Linux systems give huge pages only when asked. Made beforehand on another thread, they spare a load its page faults. */
export function preferHugePages(bytes: Uint8Array): void {
  if (process.platform !== "linux" || bytes.length < LEAST_BYTES) return;
  const aligned = bytes.subarray(-bytes.byteOffset & (PAGE - 1));
  try {
    const koffi: Pick<typeof import("koffi"), "load"> = createRequire(import.meta.url)("koffi");
    const madvise = koffi.load("libc.so.6").func("int madvise(void *, size_t, int)");
    madvise(aligned, aligned.length, MADV_HUGEPAGE);
    // The callback holds the memory until then.
    madvise.async(aligned, aligned.length, MADV_POPULATE_WRITE, () => aligned);
  } catch {
    // It is only a hint, and koffi has no build for some systems.
  }
}
