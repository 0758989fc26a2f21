import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { digestText } from "../host/digest.js";
import { PlanrunError } from "../host/errors.js";
import type { ByteSource, FileDigest, TransferOptions } from "../host/host.js";
import { sum } from "../host/numbers.js";
import { chunksOf, fetchFile } from "./fetch.js";
import type { Store } from "./store.js";

const BLOCK_BYTES = 2 ** 20;
/** The blocks that are stored at once, and that are kept in memory for the small reads of neighbouring tensors. */
const BATCH = 16;

export interface Description {
  readonly size: number;
  /** What changes when the file does. A file with none is not kept. */
  readonly version?: string;
  /** The same, if each answer must bear it. */
  readonly validator?: string;
  readonly sha256?: string;
}

export const validatorOf = ({ headers }: Response): string | undefined =>
  headers.get("etag")?.replace(/^W\//, "") ?? headers.get("last-modified") ?? undefined;

/** A file on a web server, read by ranges, and kept in blocks. */
export class RemoteFile implements ByteSource {
  readonly name: string;
  readonly size: number;
  readonly #url: string;
  readonly #headers: Record<string, string>;
  readonly #description: Description;
  readonly #store: Store | undefined;
  readonly #key: string;
  readonly #recent = new Map<number, Uint8Array>();

  constructor(name: string, url: string, headers: Record<string, string>, description: Description, store: Store) {
    this.name = name;
    this.size = description.size;
    this.#url = url;
    this.#headers = headers;
    this.#description = description;
    this.#store = description.version === undefined ? undefined : store;
    this.#key = digestText(JSON.stringify([name, description.size, description.version])).slice(0, 32);
    store.want(this.#key);
  }

  get missingBytes(): number {
    return sum(this.#missing().map((block) => this.#sizeOf(block)));
  }

  async read(offset: number, target: Uint8Array): Promise<void> {
    if (offset + target.length > this.size) throw new PlanrunError("model_corrupt", `${this.name} is cut short`);
    const end = Math.ceil((offset + target.length) / BLOCK_BYTES);
    const take = (block: number, bytes: Uint8Array): void => {
      const start = block * BLOCK_BYTES - offset;
      target.set(bytes.subarray(Math.max(0, -start), target.length - start), Math.max(0, start));
      this.#recent.set(block, bytes);
      for (const old of [...this.#recent.keys()].slice(0, -BATCH)) this.#recent.delete(old);
    };
    for (let block = Math.floor(offset / BLOCK_BYTES); block < end && target.length > 0; block++) {
      const kept = this.#recent.get(block) ?? (await this.#store?.get(`${this.#key}.${block}`));
      if (kept) take(block, kept);
      else return this.#download(block, end, take);
    }
  }

  /** Keeps as much as the cache has room for. The rest is fetched when it is read. */
  async fetch({ signal, onProgress }: TransferOptions): Promise<void> {
    const missing = this.#missing();
    if (!this.#store || missing.length === 0) return;
    const report = (block: number): void =>
      onProgress?.({
        stage: "download",
        file: this.name,
        loaded: block * BLOCK_BYTES + this.#sizeOf(block),
        total: this.size,
      });
    await this.#download(missing[0], missing[missing.length - 1] + 1, report, { signal, whileKept: true });
  }

  async digest(): Promise<FileDigest> {
    const compute = async (): Promise<string> => {
      const [hash, bytes] = [sha256.create(), new Uint8Array(Math.min(this.size, 4 * BLOCK_BYTES))];
      for (let at = 0; at < this.size; at += bytes.length) {
        await this.read(at, bytes.subarray(0, this.size - at));
        hash.update(bytes.subarray(0, this.size - at));
      }
      return bytesToHex(hash.digest());
    };
    return {
      size: this.size,
      sha256:
        this.#description.sha256 ?? (await (this.#store?.remember(`digest ${this.#key}`, true, compute) ?? compute())),
    };
  }

  #sizeOf(block: number): number {
    return Math.min(BLOCK_BYTES, this.size - block * BLOCK_BYTES);
  }

  #missing(): number[] {
    const blocks = Array.from({ length: Math.ceil(this.size / BLOCK_BYTES) }, (_, block) => block);
    return blocks.filter((block) => !this.#store?.has(`${this.#key}.${block}`));
  }

  async #download(
    first: number,
    end: number,
    onBlock: (block: number, bytes: Uint8Array) => void,
    { signal, whileKept }: { signal?: AbortSignal; whileKept?: boolean } = {},
  ): Promise<void> {
    const start = first * BLOCK_BYTES;
    const range = `bytes=${start}-${Math.min(this.size, end * BLOCK_BYTES) - 1}`;
    const response = await fetchFile(this.#url, { headers: { ...this.#headers, range }, signal });
    const { validator } = this.#description;
    if (!response || (validator && (validatorOf(response) ?? validator) !== validator))
      throw new PlanrunError("download_failed", `${this.name} changed while it was being read`);
    // A server that ignores Range starts from the beginning.
    let [skip, block, filled] = [response.status === 206 ? 0 : start, first, 0];
    let bytes = new Uint8Array(this.#sizeOf(block));
    const batch: [string, Uint8Array][] = [];
    for await (const whole of chunksOf(response)) {
      let chunk = whole.subarray(skip);
      skip = Math.max(0, skip - whole.length);
      while (chunk.length > 0) {
        const part = chunk.subarray(0, bytes.length - filled);
        bytes.set(part, filled);
        [filled, chunk] = [filled + part.length, chunk.subarray(part.length)];
        if (filled < bytes.length) break;
        onBlock(block, bytes);
        batch.push([`${this.#key}.${block++}`, bytes]);
        const isKept = (batch.length < BATCH && block < end) || (await this.#store?.put(batch.splice(0)));
        if (!this.#store) batch.length = 0;
        if (block === end || (whileKept && !isKept)) return;
        [bytes, filled] = [new Uint8Array(this.#sizeOf(block)), 0];
      }
    }
    throw new PlanrunError("download_failed", `${this.name} was cut short: it should have ${this.size} bytes`);
  }
}
