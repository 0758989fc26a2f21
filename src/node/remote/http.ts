import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, PlanrunError } from "../../host/errors.js";
import type { TransferOptions } from "../../host/host.js";
import { errorCodeOf } from "../files.js";
import type { HubSettings } from "./settings.js";

export interface RemoteFile {
  readonly name: string;
  readonly url: string;
  /** The name of its blob in the cache. If it is 64 hex digits, the file's SHA-256. */
  readonly blob: string;
  readonly size: number;
  /** The ETag that a download must carry, where a URL's content can change. */
  readonly etag?: string;
}

/** A server, as its messages name it. */
export interface Server {
  /** Such as "the hub at https://huggingface.co". It holds no secret. */
  readonly label: string;
  readonly origin: string;
  /** Sent to `origin` alone. When `fetch` follows a redirect elsewhere, it drops the header too. */
  readonly authorization?: string;
  /** The error for a status of 400 to 499, other than 429. */
  refusal(response: Response): PlanrunError;
}

/** An answer that was whole, and shorter than the file. It may be something else, so none of it can be resumed from. */
export class ShortAnswer extends PlanrunError {}

const TRIES = 4;
const FIRST_BACKOFF = 250;
/** The hub counts requests in windows of five minutes. */
const LONGEST_WAIT = 300_000;

function causeOf(error: unknown): string {
  const cause = (error as Error).cause ?? error;
  return typeof errorCodeOf(cause) === "string" ? `${errorCodeOf(cause)}` : messageOf(cause);
}

/** The milliseconds that a server asks for: by the `t` of the hub's RateLimit header, or by Retry-After. */
function askedDelay({ headers, status }: Response): number | undefined {
  const reset = status === 429 ? /\bt\s*=\s*(\d+)/.exec(headers.get("ratelimit") ?? "")?.[1] : undefined;
  const after = reset ?? headers.get("retry-after") ?? "";
  const delay = /^\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - Date.now();
  return Number.isNaN(delay) ? undefined : Math.max(0, delay);
}

/** Node's own `fetch` ignores the proxy variables. */
async function chooseFetch(): Promise<typeof fetch> {
  if (!["HTTP_PROXY", "HTTPS_PROXY"].some((name) => process.env[name] || process.env[name.toLowerCase()])) return fetch;
  const undici = await import("undici");
  const dispatcher = new undici.EnvHttpProxyAgent({ proxyTunnel: false });
  return ((url: string, init: object) => undici.fetch(url, { ...init, dispatcher })) as unknown as typeof fetch;
}

/** Requests to one server, with time limits, retries and proxies. */
export class Http {
  readonly #server: Server;
  readonly #settings: HubSettings;
  readonly #options: TransferOptions;
  readonly #fetch = chooseFetch();

  constructor(server: Server, settings: HubSettings, options: TransferOptions) {
    this.#server = server;
    this.#settings = settings;
    this.#options = options;
  }

  /** A request whose answer is short. A status of 400 to 499 is left to the caller. */
  async ask(url: string, init: RequestInit): Promise<Response> {
    try {
      return await this.#send(
        url,
        init,
        () => AbortSignal.timeout(this.#settings.metadataTimeout),
        this.#options.signal,
      );
    } catch (error) {
      this.#options.signal?.throwIfAborted();
      throw this.unreachable(causeOf(error));
    }
  }

  /** The bytes of a file from `start` up to `end`. It throws `download_failed` if they stop or stall before that. */
  async *bytes(file: RemoteFile, start: number, end: number, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
    if (start >= end) return;
    let stall = new AbortController();
    const timer = setTimeout(() => stall.abort(new Error("no data arrived in time")), this.#settings.downloadTimeout);
    const restart = (): AbortSignal => {
      stall = new AbortController();
      timer.refresh();
      return stall.signal;
    };
    let position = start;
    let reason = "the connection closed";
    try {
      const headers: Record<string, string> =
        start === 0 && end === file.size ? {} : { range: `bytes=${start}-${end === file.size ? "" : end - 1}` };
      const response = await this.#send(file.url, { headers }, restart, signal);
      if (!response.ok) throw this.#server.refusal(response);
      this.#demandTheFile(response, file, start);
      // A server that ignores Range starts from the beginning.
      let skip = response.status === 206 ? 0 : start;
      for await (const chunk of response.body ?? []) {
        timer.refresh();
        if (position === 0 && /^\s*<(!doctype html|html)/i.test(new TextDecoder().decode(chunk.subarray(0, 64))))
          throw this.#webPage(file.name);
        const wanted = chunk.subarray(Math.min(skip, chunk.length), skip + end - position);
        skip = Math.max(0, skip - chunk.length);
        position += wanted.length;
        yield wanted;
        if (position === end) return;
      }
      if (response.status !== 206) {
        throw new ShortAnswer(
          "download_failed",
          `${file.name} from ${this.#server.label} was cut short: it should have ${file.size} bytes`,
          { hint: "run the command again" },
        );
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
      `the download of ${file.name} from ${this.#server.label} was cut at byte ${position} of ${file.size}: ${reason}`,
      {
        hint: "run the command again; it resumes where it stopped",
      },
    );
  }

  /** A sign-in page or a site's own "not found" page often comes with status 200. */
  refuseWebPage({ headers }: Response, name: string): void {
    if (headers.get("content-type")?.startsWith("text/html")) throw this.#webPage(name);
  }

  unreachable(reason: string): PlanrunError {
    return new PlanrunError("hub_unreachable", `${this.#server.label} cannot be reached: ${reason}`, {
      hint: "check the network and the proxy variables, or name a model folder on disk",
    });
  }

  #webPage(name: string): PlanrunError {
    return this.unreachable(`it answered with a web page in place of ${name}`);
  }

  #demandTheFile(response: Response, file: RemoteFile, start: number): void {
    const { headers, status } = response;
    this.refuseWebPage(response, file.name);
    const [, from = start, total] = /bytes (\d+)-\d+\/(\d+)/.exec(headers.get("content-range") ?? "") ?? [];
    // A shorter answer is a cut one, and is reported as that.
    const length = status === 206 ? total : Math.max(file.size, Number(headers.get("content-length")));
    const changed = file.etag !== undefined && (headers.get("etag") ?? file.etag) !== file.etag;
    if (changed || Number(from) !== start || Number(length ?? file.size) !== file.size) {
      throw this.unreachable(
        `it sent other bytes than it described for ${file.name}, which may have changed meanwhile`,
      );
    }
  }

  /** Tries again after a rate limit or a server's error. `limit` gives each try its own time limit. */
  async #send(
    url: string,
    init: RequestInit,
    limit: () => AbortSignal,
    signal: AbortSignal | undefined,
  ): Promise<Response> {
    const { origin, authorization, label } = this.#server;
    const headers = {
      "accept-encoding": "identity",
      "user-agent": "planrun",
      ...(authorization && new URL(url).origin === origin ? { authorization } : {}),
      ...init.headers,
    };
    for (let attempt = 1; ; attempt++) {
      const response = await (await this.#fetch)(url, {
        ...init,
        headers,
        signal: AbortSignal.any(signal ? [limit(), signal] : [limit()]),
      });
      if (![429, 500, 502, 503, 504].includes(response.status)) return response;
      await response.body?.cancel();
      const delay = askedDelay(response) ?? FIRST_BACKOFF * 2 ** (attempt - 1);
      const what = `HTTP ${response.status}${response.status === 429 ? ", a rate limit" : ""}`;
      if (attempt === TRIES || delay > LONGEST_WAIT) throw new Error(`it answered ${what}`);
      if (delay >= 1000)
        this.#options.onNotice?.(`${label} answered ${what}; trying again in ${Math.round(delay / 1000)} s`);
      await sleep(delay, undefined, { signal });
    }
  }
}
