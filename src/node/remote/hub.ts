import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { digestText } from "../../host/digest.js";
import { PlanrunError } from "../../host/errors.js";
import type { ModelFiles, TransferOptions } from "../../host/host.js";
import { containedName, urlPathOf } from "../../host/model-names.js";
import { quote, withoutSecrets } from "../../host/text.js";
import { errorCodeOf, statIfPresent, writeHint } from "../files.js";
import { cachedFiles, offlineFiles, type Remote } from "./cache.js";
import { Http, type RemoteFile } from "./http.js";
import { type HubSettings, hubSettings } from "./settings.js";

const COMMIT = /^[0-9a-f]{40}$/;
const MAX_REDIRECTS = 5;

/** An answer of 401 or 403. A copy that was downloaded with a token may be used without one. */
class Denial extends PlanrunError {}

/**
 * The hub's protocol, for one repository. `@huggingface/hub` can neither resume a download nor report its progress,
 * and those are most of what is needed here.
 */
class HubClient {
  readonly http: Http;
  readonly #settings: HubSettings;
  readonly #repository: string;
  readonly #revision: string;

  constructor(settings: HubSettings, repository: string, revision: string, options: TransferOptions) {
    const { endpoint, token } = settings;
    if (token !== undefined && !/^[\x21-\x7e]+$/.test(token)) {
      throw new PlanrunError("hub_denied", "the hub token has characters that no token has", {
        hint: "check HF_TOKEN",
      });
    }
    if (!URL.canParse(endpoint) || new URL(endpoint).password)
      throw new PlanrunError("hub_unreachable", "HF_ENDPOINT must be a URL, with no password in it");
    this.#settings = settings;
    this.#repository = repository;
    this.#revision = revision;
    const server = {
      label: `the hub at ${withoutSecrets(endpoint)}`,
      origin: new URL(endpoint).origin,
      authorization: token && `Bearer ${token}`,
    };
    this.http = new Http({ ...server, refusal: (response) => this.#refusal(response) }, settings, options);
  }

  /** A file's identity at a revision, or nothing if the repository has no such file. A proxy may say that too, so `onAbsent` is only for the hub's own word. */
  async describe(
    revision: string,
    name: string,
    onAbsent?: () => Promise<void>,
  ): Promise<(RemoteFile & { commit: string }) | undefined> {
    let url = this.#fileUrl(revision, name);
    let commit = COMMIT.test(revision) ? revision : null;
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      const response = await this.http.ask(url, { method: "HEAD", redirect: "manual" });
      const { headers, status } = response;
      commit ??= headers.get("x-repo-commit");
      // A large file's redirect describes the file itself. Any other is followed.
      const location = status >= 300 && status < 400 ? headers.get("location") : null;
      if (location && !headers.has("x-linked-size")) {
        url = new URL(location, url).href;
        continue;
      }
      const kind = headers.get("x-error-code");
      if (status === 404 && kind === "EntryNotFound") await onAbsent?.();
      if (status === 404 && (kind ?? "EntryNotFound") === "EntryNotFound") return undefined;
      if (status >= 400) throw this.#refusal(response);
      if (!location) this.http.refuseWebPage(response, name);
      const etag = (headers.get("x-linked-etag") ?? headers.get("etag"))?.replace(/^W\/|"/g, "");
      const size = Number(headers.get("x-linked-size") ?? headers.get("content-length") ?? Number.NaN);
      if (!etag || !commit || !COMMIT.test(commit) || !Number.isSafeInteger(size)) break;
      return {
        name,
        commit,
        size,
        url: this.#fileUrl(commit, name),
        blob: /^\w+$/.test(etag) ? etag : digestText(etag).slice(0, 40),
      };
    }
    throw this.http.unreachable(`its answer for ${name} lacks the commit, ETag or size that a hub sends`);
  }

  /** The commit that a revision stands for, and its files. */
  async list(revision: string): Promise<{ commit: string | undefined; names: string[] }> {
    const response = await this.http.ask(
      `${this.#settings.endpoint}/api/models/${this.#repository}/revision/${encodeURIComponent(revision)}`,
      {},
    );
    if (!response.ok) throw this.#refusal(response);
    const { sha, siblings } = ((await response.json().catch(() => null)) ?? {}) as {
      sha?: string;
      siblings?: { rfilename: string }[];
    };
    return {
      commit: COMMIT.test(String(sha)) ? sha : undefined,
      names: Array.isArray(siblings) ? siblings.map((file) => String(file?.rfilename)) : [],
    };
  }

  #fileUrl(revision: string, name: string): string {
    return `${this.#settings.endpoint}/${this.#repository}/resolve/${encodeURIComponent(revision)}/${urlPathOf(name)}`;
  }

  #refusal({ status, headers }: Response): PlanrunError {
    const repository = this.#repository;
    const kind = headers.get("x-error-code");
    if (kind === "RevisionNotFound")
      return new PlanrunError("model_not_found", `${repository} has no revision ${quote(this.#revision)}`);
    const isDenied = status === 401 || status === 403;
    // To one with no token, the hub answers 401 for a name that nobody has, so as not to tell which are private.
    if (kind === "RepoNotFound" || status === 404 || (status === 401 && kind === null && !this.#settings.token)) {
      return new (isDenied ? Denial : PlanrunError)(
        "model_not_found",
        `the model ${repository} was not found on the hub, and is not a folder`,
        { hint: "check its spelling; a private model needs HF_TOKEN" },
      );
    }
    if (!isDenied) return this.http.unreachable(`it answered HTTP ${status}`);
    const what = kind === "GatedRepo" ? "is gated" : "is gated, private or not served";
    const token = this.#settings.token
      ? "the token in use does not grant access"
      : "set HF_TOKEN to a token of that account";
    return new Denial("hub_denied", `the model ${repository} ${what} (HTTP ${status})`, {
      hint: `ask for access on the model's page; ${token}`,
    });
  }
}

/**
 * One commit of a repository, through the cache layout that Hugging Face's own clients share: `refs/<revision>` holds a
 * commit, `snapshots/<commit>` its files, and `.no_exist/<commit>` the names that it lacks.
 */
export async function openHubRepository(
  repository: string,
  revision: string,
  chosenFile: string | undefined,
  options: TransferOptions,
): Promise<ModelFiles> {
  if (!/^\w[\w./+-]*$/.test(revision) || revision.includes(".."))
    throw new PlanrunError("model_not_found", `${quote(revision)} is not a revision`);
  const settings = hubSettings();
  const client = new HubClient(settings, repository, revision, options);
  const root = join(settings.cache, `models--${repository.replace("/", "--")}`);
  const ref = join(root, "refs", revision);
  const known = COMMIT.test(revision) ? revision : (await readFile(ref, "utf8").catch(() => "")).trim();
  const at = (commit: string): Remote => ({
    label: repository,
    origin: { source: repository, revision: commit },
    chosenFile,
    http: client.http,
    snapshot: join(root, "snapshots", commit),
    blobs: join(root, "blobs"),
    absences: join(root, ".no_exist", commit),
    describe: (name) =>
      client.describe(commit, name, () => writeHint(join(root, ".no_exist", commit, containedName(name)), "")),
    list: async () => (await client.list(commit)).names,
    // The revision moves to a new commit only once its weights are here, so the cached copy is always a whole one.
    onComplete: async () => (commit === known ? undefined : writeHint(ref, commit)),
  });

  const isCached = COMMIT.test(known) && (await statIfPresent(at(known).snapshot)) !== undefined;
  if (settings.offline) {
    if (isCached) return offlineFiles(at(known), "HF_HUB_OFFLINE is set");
    throw new PlanrunError(
      "hub_unreachable",
      `${repository} is not in the cache at ${settings.cache}, and HF_HUB_OFFLINE is set`,
    );
  }
  if (revision === known) {
    // With no word from the hub, the cached copy is taken as it is, as it is offline.
    const remote = at(known);
    const absentIfDenied = (error: unknown) =>
      isCached && error instanceof Denial ? undefined : Promise.reject(error);
    return cachedFiles({ ...remote, describe: (name) => remote.describe(name).catch(absentIfDenied) }, options);
  }
  try {
    // A repository of GGUF files has no config.json.
    const { commit } = (await client.describe(revision, chosenFile ?? "config.json")) ?? (await client.list(revision));
    if (commit) return cachedFiles(at(commit), options);
  } catch (error) {
    if (!isCached || !(error instanceof Denial || errorCodeOf(error) === "hub_unreachable")) throw error;
    options.onNotice?.(`${(error as Error).message}; using the cached copy of ${repository}`);
    return offlineFiles(at(known), error instanceof Denial ? "the hub denies access" : "the hub cannot be reached");
  }
  throw new PlanrunError(
    "model_not_found",
    `${repository} is not a folder, and the hub has no model for it at ${quote(revision)}`,
  );
}
