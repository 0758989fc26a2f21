import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { readGgufHeader } from "../../src/models/gguf/header.js";

export const ggufPath = (name) => resolve("tests/fixtures/gguf", name);
export const MIXED_PARTS = ["mixed-00001-of-00002.gguf", "mixed-00002-of-00002.gguf"];

/** A file in memory, which fails the test that reads beyond it. With `size`, zeros follow `bytes`. */
export const sourceOf = (bytes, size = bytes.length) => ({
  name: "file",
  size,
  async read(offset, target) {
    if (!(offset >= 0 && offset + target.length <= size))
      throw new Error(`a read of ${target.length} bytes at ${offset}`);
    target.fill(0).set(bytes.subarray(offset, offset + target.length));
  },
});

export const headerOf = (name) => readGgufHeader(sourceOf(readFileSync(ggufPath(name))));

export const u32 = (value) => Buffer.from(Uint32Array.of(value).buffer);
export const u64 = (value) => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);

/** An edit that writes `replacement` over the bytes that begin `skip` after the end of `text`. */
export const patched = (text, skip, replacement) => (bytes) => {
  const copy = Buffer.from(bytes);
  if (!copy.includes(text)) throw new Error(`the file has no ${text}`);
  copy.set(Buffer.from(replacement), copy.indexOf(text) + text.length + skip);
  return copy;
};
