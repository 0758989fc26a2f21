import { copyFile, readFile, symlink } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { PlanrunError } from "../../host/errors.js";
import type { ByteSource, ModelFiles, TransferOptions } from "../../host/host.js";
import { formatBytes, quote } from "../../host/text.js";
import { containedName, errorCodeOf, reasonOf, replaceAtomically, statIfPresent, writeAtomically } from "../files.js";
import { folderFiles, MAX_SMALL_FILE_BYTES } from "../model-files.js";
import { COMMIT, HubClient, type RemoteFile } from "./client.js";
import { downloadBlob, resumedBytes } from "./download.js";
import { hubSettings } from "./settings.js";

/**
 * One commit of a hub repository, through Hugging Face's cache layout, which its own clients share:
 * `refs/<revision>` holds a commit, `snapshots/<commit>/<name>` links to `blobs/<etag>`, and an empty
 * `.no_exist/<commit>/<name>` records that the commit has no such file.
 */
class HubRepository implements ModelFiles {
  readonly label: string;
  readonly chosenFile: string | undefined;
  readonly #client: HubClient;
  readonly #root: string;
  readonly #commit: string;
  readonly #snapshot: ModelFiles;
  readonly #signal: AbortSignal | undefined;
  readonly #remote = new Map<string, RemoteFile>();
  readonly #onComplete: () => Promise<void>;

  constructor(
    place: { label: string; root: string; commit: string; chosenFile?: string },
    client: HubClient,
    signal: AbortSignal | undefined,
    onComplete: () => Promise<void>,
  ) {
    this.label = place.label;
    this.chosenFile = place.chosenFile;
    this.#root = place.root;
    this.#commit = place.commit;
    this.#client = client;
    this.#signal = signal;
    this.#onComplete = onComplete;
    this.#snapshot = folderFiles(this.#snapshotPath("."));
  }

  list(): Promise<string[]> {
    return this.#client.list(this.#commit, this.#signal);
  }

  async read(name: string): Promise<Uint8Array | undefined> {
    const file = await this.#missingLocally(name);
    if (file && file.size > MAX_SMALL_FILE_BYTES)
      throw new PlanrunError(
        "model_corrupt",
        `${name} is ${formatBytes(file.size)}, too large to be what its name says`,
      );
    if (file) await this.#download(file, { signal: this.#signal });
    return this.#snapshot.read(name);
  }

  async open(name: string): Promise<ByteSource | undefined> {
    const file = await this.#missingLocally(name);
    if (!file) return this.#snapshot.open(name);
    let local: ByteSource | undefined;
    const read: ByteSource["read"] = async (offset, target) => {
      local ??= await this.#snapshot.open(name);
      if (local) return local.read(offset, target);
      let filled = 0;
      for await (const chunk of resumedBytes(this.#client, file, offset, offset + target.length, this.#signal)) {
        target.set(chunk, filled);
        filled += chunk.length;
      }
    };
    return { name, size: file.size, read };
  }

  async missingBytes(names: readonly string[]): Promise<number> {
    const files = await Promise.all(names.map((name) => this.#missingLocally(name)));
    return files.reduce((sum, file) => sum + (file?.size ?? 0), 0);
  }

  async fetch(names: readonly string[], options: TransferOptions): Promise<void> {
    for (const name of names) {
      const file = await this.#missingLocally(name);
      if (file) await this.#download(file, options);
    }
    await this.#onComplete();
  }

  #snapshotPath(name: string): string {
    return join(this.#root, "snapshots", this.#commit, containedName(name));
  }

  /** The file on the hub, if the hub has it and the cache does not. */
  async #missingLocally(name: string): Promise<RemoteFile | undefined> {
    const marker = join(this.#root, ".no_exist", this.#commit, containedName(name));
    if ((await statIfPresent(this.#snapshotPath(name))) || (await statIfPresent(marker))) return undefined;
    const file = this.#remote.get(name) ?? (await this.#client.describe(this.#commit, name, this.#signal));
    if (file) this.#remote.set(name, file);
    else await writeHint(marker, "");
    return file;
  }

  async #download(file: RemoteFile, options: TransferOptions): Promise<void> {
    const blob = join(this.#root, "blobs", file.etag);
    const link = this.#snapshotPath(file.name);
    try {
      if ((await statIfPresent(blob))?.size !== file.size) await downloadBlob(this.#client, file, blob, options);
      // Windows allows symbolic links only to some users.
      await replaceAtomically(link, (temporary) =>
        symlink(relative(dirname(link), blob), temporary).catch(() => copyFile(blob, temporary)),
      );
    } catch (cause) {
      if (!(cause instanceof Error && "syscall" in cause)) throw cause;
      throw new PlanrunError("download_failed", `${file.name} cannot be saved in ${this.#root}: ${reasonOf(cause)}`, {
        cause,
        hint: "HF_HOME moves the cache",
      });
    }
  }
}

/** For what only saves a later request, so that a full cache may be read-only. */
function writeHint(path: string, text: string): Promise<void> {
  return writeAtomically(path, text).catch(() => {});
}

export async function openHubRepository(
  repository: string,
  revision: string,
  chosenFile: string | undefined,
  options: TransferOptions,
): Promise<ModelFiles> {
  if (!/^\w[\w./+-]*$/.test(revision) || revision.includes(".."))
    throw new PlanrunError("model_not_found", `${quote(revision)} is not a revision`);
  const settings = hubSettings();
  const root = join(settings.cache, `models--${repository.replace("/", "--")}`);
  const ref = join(root, "refs", revision);
  const known = COMMIT.test(revision) ? revision : (await readFile(ref, "utf8").catch(() => "")).trim();
  const snapshot = join(root, "snapshots", known);
  const isCached = COMMIT.test(known) && (await statIfPresent(snapshot)) !== undefined;
  const cachedCopy = (why: string): ModelFiles => ({
    ...folderFiles(snapshot, chosenFile),
    label: `the cached copy of ${repository} (${why})`,
  });
  if (settings.offline) {
    if (isCached) return cachedCopy("HF_HUB_OFFLINE is set");
    throw new PlanrunError(
      "hub_unreachable",
      `${repository} is not in the cache at ${settings.cache}, and HF_HUB_OFFLINE is set`,
    );
  }

  const client = new HubClient(settings, repository);
  let config: RemoteFile | undefined;
  try {
    config = await client.describe(revision, "config.json", options.signal);
  } catch (error) {
    if (errorCodeOf(error) !== "hub_unreachable" || !isCached) throw error;
    options.onNotice?.(`${(error as Error).message}; using the cached copy`);
    return cachedCopy("the hub cannot be reached");
  }
  if (!config)
    throw new PlanrunError(
      "model_not_found",
      `${repository} is not a folder, and the hub has no config.json for it at ${quote(revision)}`,
    );
  const { commit } = config;
  // The revision moves to a new commit only once its weights are here, so the cached copy is always a whole one.
  const pointRef = async (): Promise<void> => (commit === known ? undefined : writeHint(ref, commit));
  return new HubRepository({ label: repository, root, commit, chosenFile }, client, options.signal, pointRef);
}
