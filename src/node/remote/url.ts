import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { digestText } from "../../host/digest.js";
import { PlanrunError } from "../../host/errors.js";
import type { ModelFiles, ModelReference, TransferOptions } from "../../host/host.js";
import { folderOfUrl, urlPathOf } from "../../host/model-names.js";
import { withoutSecrets } from "../../host/text.js";
import { errorCodeOf, statIfPresent } from "../files.js";
import { cachedFiles, offlineFiles, type Remote } from "./cache.js";
import { Http, type RemoteFile } from "./http.js";
import { hubSettings, planrunCacheFolder } from "./settings.js";

/**
 * A model on any web server: the URL of its folder, or of its weights file. The URL's query, and its user and password,
 * go with every request to that server; the hub's token never does. With `pinned`, cached files are not checked again.
 */
export async function openUrl(
  { source, revision, file }: ModelReference,
  pinned: boolean,
  options: TransferOptions,
): Promise<ModelFiles> {
  const label = withoutSecrets(source);
  if (!/^https?:/i.test(source) || !URL.canParse(source))
    throw new PlanrunError("model_unsupported", `${label} is not an http or https URL`);
  if (revision !== undefined)
    throw new PlanrunError("model_unsupported", `model.revision is for hub models, and ${label} is a URL`);
  const { origin, search, username, password } = new URL(source);
  const { folder, file: named } = folderOfUrl(new URL(source));
  const chosenFile = file ?? named;
  const refusal = ({ status }: Response): PlanrunError =>
    new PlanrunError(status === 404 ? "model_not_found" : "hub_denied", `${label} answered HTTP ${status}`);
  const authorization = username
    ? `Basic ${Buffer.from(decodeURIComponent(`${username}:${password}`)).toString("base64")}`
    : undefined;
  const http = new Http({ label: `the server of ${label}`, origin, authorization, refusal }, hubSettings(), options);

  async function describe(name: string): Promise<RemoteFile | undefined> {
    const url = `${folder}/${urlPathOf(name)}${search}`;
    // Not HEAD, which signed URLs and some servers refuse.
    const response = await http.ask(url, { headers: { range: "bytes=0-0" } });
    const { headers, status } = response;
    await response.body?.cancel();
    // Object stores answer 403 for a missing file, to one who may not list them.
    if (status === 404 || (status === 403 && name !== (chosenFile ?? "config.json"))) return undefined;
    if (!response.ok) throw refusal(response);
    http.refuseWebPage(response, name);
    const size = Number(
      (status === 206 ? headers.get("content-range")?.split("/")[1] : headers.get("content-length")) ?? Number.NaN,
    );
    if (!Number.isSafeInteger(size)) throw http.unreachable(`it does not say how long ${name} is`);
    const etag = headers.get("etag") ?? undefined;
    // With no way to tell that a file is unchanged, it is downloaded each time.
    const version = etag ?? headers.get("last-modified") ?? randomUUID();
    return { name, url, size, etag, blob: digestText(JSON.stringify([name, size, version])).slice(0, 40) };
  }

  const root = join(planrunCacheFolder(), "urls", digestText(folder).slice(0, 32));
  const remote: Remote = {
    label,
    origin: { source: label },
    chosenFile,
    http,
    snapshot: join(root, "files"),
    blobs: join(root, "blobs"),
    mayChange: !pinned,
    describe,
    list: async () => [],
  };
  try {
    const probed = chosenFile ?? "config.json";
    return cachedFiles(remote, options, new Map(pinned ? [] : [[probed, await describe(probed)]]));
  } catch (error) {
    if (errorCodeOf(error) !== "hub_unreachable" || !(await statIfPresent(remote.snapshot))) throw error;
    options.onNotice?.(`${(error as Error).message}; using the cached copy`);
    return offlineFiles(remote, "its server cannot be reached");
  }
}
