type Advise = ReturnType<ReturnType<typeof import("koffi").load>["func"]>;

const [MADV_HUGEPAGE, MADV_POPULATE_WRITE] = [14, 23];
/** The largest base page that Linux has. A WebAssembly memory starts on one. */
const PAGE = 2 ** 16;
/** Below this, loading koffi costs more than huge pages save. */
const LEAST_BYTES = 2 ** 24;

let advise: Promise<Advise | undefined> | undefined;

/** Most Linux systems give huge pages only when asked. They are filled with far fewer faults, and read with fewer misses. */
export async function preferHugePages(bytes: Uint8Array): Promise<void> {
  if (process.platform !== "linux" || bytes.length < LEAST_BYTES) return;
  advise ??= import("koffi")
    .then((koffi) => koffi.default.load("libc.so.6").func("int madvise(void *, size_t, int)"))
    .catch(() => undefined);
  const aligned = bytes.subarray(-bytes.byteOffset & (PAGE - 1));
  const madvise = await advise;
  madvise?.(aligned, aligned.length, MADV_HUGEPAGE);
  // On another thread, while this one compiles. The callback holds the memory until then. Either hint may be ignored.
  madvise?.async(aligned, aligned.length, MADV_POPULATE_WRITE, () => aligned);
}
