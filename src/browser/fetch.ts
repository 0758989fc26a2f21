import { messageOf, PlanrunError } from "../host/errors.js";
import { formatBytes, withoutSecrets } from "../host/text.js";

/** The answer, or nothing if there is no such file. Many servers answer for any path with their front page. */
export async function fetchFile(url: string, init: RequestInit = {}): Promise<Response | undefined> {
  const label = withoutSecrets(url);
  // The browser's own cache would keep a second copy of the weights, outside the cap.
  const response = await fetch(url, { cache: "no-store", ...init }).catch((cause: unknown) => {
    init.signal?.throwIfAborted();
    throw new PlanrunError("hub_unreachable", `${label} cannot be reached: ${messageOf(cause)}`, {
      hint: "a server of another origin must allow this one (CORS)",
      cause,
    });
  });
  const { ok, status, headers } = response;
  if (ok && !headers.get("content-type")?.startsWith("text/html")) return response;
  await response.body?.cancel();
  if (ok || status === 404) return undefined;
  throw new PlanrunError(
    status === 401 || status === 403 ? "hub_denied" : "hub_unreachable",
    `${label} answered HTTP ${status}`,
  );
}

export async function* chunksOf({ body, url }: Response): AsyncGenerator<Uint8Array> {
  const reader = body?.getReader();
  try {
    for (let next = await reader?.read(); next && !next.done; next = await reader?.read()) yield next.value;
  } catch (cause) {
    throw new PlanrunError("download_failed", `the download of ${withoutSecrets(url)} was cut: ${messageOf(cause)}`, {
      cause,
    });
  } finally {
    reader?.cancel().catch(() => {});
  }
}

export async function bytesWithin(response: Response, maxBytes: number): Promise<Uint8Array> {
  const parts: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of chunksOf(response)) {
    size += chunk.length;
    if (size > maxBytes)
      throw new PlanrunError(
        "file_unreadable",
        `${withoutSecrets(response.url)} is larger than the limit of ${formatBytes(maxBytes)}`,
      );
    parts.push(chunk);
  }
  return new Uint8Array(await new Blob(parts as BlobPart[]).arrayBuffer());
}
