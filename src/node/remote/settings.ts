import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";

/** The environment variables that Hugging Face's own clients honour. */
export interface HubSettings {
  readonly endpoint: string;
  readonly cache: string;
  readonly token: string | undefined;
  readonly offline: boolean;
  /** Milliseconds to wait for a file's metadata, and for the next bytes of a download. */
  readonly metadataTimeout: number;
  readonly downloadTimeout: number;
}

function userCacheFolder(): string {
  return process.env.XDG_CACHE_HOME || join(homedir(), ".cache");
}

export function planrunCacheFolder(): string {
  return process.env.PLANRUN_CACHE || join(userCacheFolder(), "planrun");
}

function savedToken(path: string): string | undefined {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return undefined;
  }
}

/** A longer delay would overflow a timer, which then fires at once. */
function milliseconds(seconds: string | undefined, fallback: number): number {
  return Math.min(1000 * (Number(seconds) > 0 ? Number(seconds) : fallback), 2 ** 31 - 1);
}

export function hubSettings(): HubSettings {
  const { env } = process;
  const expand = (path: string): string => path.replace(/^~(?=$|\/)/, homedir());
  const home = expand(env.HF_HOME || join(userCacheFolder(), "huggingface"));
  return {
    endpoint: (env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, ""),
    cache: expand(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(home, "hub")),
    token:
      (env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN || savedToken(env.HF_TOKEN_PATH || join(home, "token")))?.trim() ||
      undefined,
    offline: /^(1|true|yes|on)$/i.test(env.HF_HUB_OFFLINE ?? ""),
    metadataTimeout: milliseconds(env.HF_HUB_ETAG_TIMEOUT, 10),
    downloadTimeout: milliseconds(env.HF_HUB_DOWNLOAD_TIMEOUT, 30),
  };
}
