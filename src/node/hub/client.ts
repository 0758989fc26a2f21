import { digestText } from "../../host/digest.js";
import { messageOf, PlanrunError } from "../../host/errors.js";
import { quote } from "../../host/text.js";
import { errorCodeOf } from "../files.js";
import type { HubSettings } from "./settings.js";

export interface RemoteFile {
  readonly name: string;
  readonly commit: string;
  /** The name of its blob in the cache. For a large file, its SHA-256. */
  readonly etag: string;
  readonly size: number;
}

export const COMMIT = /^[0-9a-f]{40}$/;

const MAX_REDIRECTS = 5;

function causeOf(error: unknown): string {
  const cause = (error as Error).cause ?? error;
  return errorCodeOf(cause) && typeof errorCodeOf(cause) === "string" ? `${errorCodeOf(cause)}` : messageOf(cause);
}

/**
 * The hub's HTTP protocol, for one repository. `@huggingface/hub` can neither resume a download nor report its
 * progress, and those are most of what is needed here.
 */
export class HubClient {
  readonly #settings: HubSettings;
  readonly #repository: string;

  constructor(settings: HubSettings, repository: string) {
    if (settings.token !== undefined && !/^[\x21-\x7e]+$/.test(settings.token)) {
      throw new PlanrunError("hub_denied", "the hub token has characters that no token has", {
        hint: "check HF_TOKEN",
      });
    }
    this.#settings = settings;
    this.#repository = repository;
  }

  /** A file's identity at a revision, or nothing if the repository has no such file. */
  async describe(revision: string, name: string, signal?: AbortSignal): Promise<RemoteFile | undefined> {
    let url = this.#fileUrl(revision, name);
    let commit = COMMIT.test(revision) ? revision : null;
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      const response = await this.#metadata(url, { method: "HEAD", redirect: "manual" }, signal);
      const { headers, status } = response;
      commit ??= headers.get("x-repo-commit");
      // A large file's redirect describes the file itself. Any other is followed.
      const location = status >= 300 && status < 400 ? headers.get("location") : null;
      if (location && !headers.has("x-linked-size")) {
        url = new URL(location, url).href;
        continue;
      }
      if (status === 404 && (headers.get("x-error-code") ?? "EntryNotFound") === "EntryNotFound") return undefined;
      if (status >= 400) throw this.#refusal(response, revision);
      const etag = (headers.get("x-linked-etag") ?? headers.get("etag"))?.replace(/^W\/|"/g, "");
      const size = Number(headers.get("x-linked-size") ?? headers.get("content-length") ?? Number.NaN);
      if (!etag || !commit || !COMMIT.test(commit) || !Number.isSafeInteger(size)) break;
      return { name, commit, size, etag: /^\w+$/.test(etag) ? etag : digestText(etag).slice(0, 40) };
    }
    throw this.#unreachable(`its answer for ${name} lacks the commit, ETag or size that a hub sends`);
  }

  async list(commit: string, signal?: AbortSignal): Promise<string[]> {
    const response = await this.#metadata(
      `${this.#settings.endpoint}/api/models/${this.#repository}/revision/${commit}`,
      {},
      signal,
    );
    if (!response.ok) throw this.#refusal(response, commit);
    const info = (await response.json().catch(() => ({}))) as { siblings?: { rfilename: string }[] };
    return (info.siblings ?? []).map(({ rfilename }) => String(rfilename));
  }

  /** The bytes of a file from `start` up to `end`. It throws `download_failed` if they stop or stall before that. */
  async *bytes(file: RemoteFile, start: number, end: number, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
    if (start >= end) return;
    const stall = new AbortController();
    const timer = setTimeout(() => stall.abort(new Error("no data arrived in time")), this.#settings.downloadTimeout);
    let position = start;
    let reason = "the connection closed";
    try {
      const range = start === 0 && end === file.size ? undefined : `bytes=${start}-${end === file.size ? "" : end - 1}`;
      const response = await this.#fetch(this.#fileUrl(file.commit, file.name), {}, [stall.signal, signal], range);
      if (response.status >= 500 || response.status === 429) throw new Error(`HTTP ${response.status}`);
      if (!response.ok) throw this.#refusal(response, file.commit);
      // A server that ignores Range starts from the beginning.
      let skip = response.status === 206 ? 0 : start;
      for await (const chunk of response.body ?? []) {
        timer.refresh();
        const wanted = chunk.subarray(Math.min(skip, chunk.length), skip + end - position);
        skip = Math.max(0, skip - chunk.length);
        position += wanted.length;
        yield wanted;
        if (position === end) return;
      }
    } catch (error) {
      signal?.throwIfAborted();
      if (error instanceof PlanrunError) throw error;
      reason = causeOf(error);
    } finally {
      clearTimeout(timer);
      stall.abort();
    }
    throw new PlanrunError(
      "download_failed",
      `the download of ${file.name} from ${this.#repository} was cut at byte ${position} of ${file.size}: ${reason}`,
      {
        hint: "run the command again; it resumes where it stopped",
      },
    );
  }

  #fileUrl(revision: string, name: string): string {
    return `${this.#settings.endpoint}/${this.#repository}/resolve/${encodeURIComponent(revision)}/${name.split("/").map(encodeURIComponent).join("/")}`;
  }

  async #metadata(url: string, init: RequestInit, signal?: AbortSignal): Promise<Response> {
    try {
      return await this.#fetch(url, init, [AbortSignal.timeout(this.#settings.metadataTimeout), signal]);
    } catch (error) {
      signal?.throwIfAborted();
      throw this.#unreachable(causeOf(error));
    }
  }

  /** The token goes to the endpoint alone. When `fetch` follows a redirect to another origin, it drops the header too. */
  #fetch(url: string, init: RequestInit, signals: (AbortSignal | undefined)[], range?: string): Promise<Response> {
    const { token, endpoint } = this.#settings;
    const headers = new Headers({ "accept-encoding": "identity", "user-agent": "planrun" });
    if (token && new URL(url).origin === new URL(endpoint).origin) headers.set("authorization", `Bearer ${token}`);
    if (range) headers.set("range", range);
    return fetch(url, { ...init, headers, signal: AbortSignal.any(signals.filter((signal) => signal !== undefined)) });
  }

  #unreachable(reason: string): PlanrunError {
    const endpoint = this.#settings.endpoint.replace(/\/\/[^/]*@/, "//");
    return new PlanrunError(
      "hub_unreachable",
      `the hub at ${endpoint} cannot be reached for ${this.#repository}: ${reason}`,
      {
        hint: "check the network and HF_ENDPOINT, or name a model folder on disk",
      },
    );
  }

  #refusal({ status, headers }: Response, revision: string): PlanrunError {
    const repository = this.#repository;
    const kind = headers.get("x-error-code");
    if (kind === "RevisionNotFound")
      return new PlanrunError("model_not_found", `${repository} has no revision ${quote(revision)}`);
    if (kind === "RepoNotFound" || status === 404) {
      return new PlanrunError(
        "model_not_found",
        `the model ${repository} was not found on the hub, and is not a folder`,
        { hint: "a private model needs HF_TOKEN" },
      );
    }
    if (status !== 401 && status !== 403) return this.#unreachable(`it answered HTTP ${status}`);
    const what = kind === "GatedRepo" ? "is gated" : "is gated, private or not served";
    const token = this.#settings.token
      ? "the token in use does not grant access"
      : "set HF_TOKEN to a token of that account";
    return new PlanrunError("hub_denied", `the model ${repository} ${what} (HTTP ${status})`, {
      hint: `ask for access on the model's page; ${token}`,
    });
  }
}
