import { PlanrunError } from "../host/errors.js";
import type { ModelFiles, ModelReference, TransferOptions } from "../host/host.js";
import { containedName, folderOfUrl, hubIdOf, MAX_SMALL_FILE_BYTES, urlPathOf } from "../host/model-names.js";
import { sum } from "../host/numbers.js";
import { formatBytes, isRecord, quote } from "../host/text.js";
import { fetchFile } from "./fetch.js";
import { type Description, RemoteFile, validatorOf } from "./remote-file.js";
import { settings } from "./settings.js";
import { Store } from "./store.js";

/** Where a model's files are. */
interface Site extends Pick<ModelFiles, "label" | "origin" | "chosenFile" | "tag" | "list"> {
  readonly store: Store;
  readonly headers: Record<string, string>;
  urlOf(name: string): string;
  describe(name: string): Promise<Description | null>;
}

async function probe(url: string, headers: Record<string, string>, signal?: AbortSignal): Promise<Description | null> {
  // Not HEAD at first, which signed URLs refuse. But another origin's Content-Range is hidden unless it says otherwise.
  const response = await fetchFile(url, { headers: { ...headers, range: "bytes=0-0" }, signal });
  if (!response) return null;
  await response.body?.cancel();
  const whole = async (): Promise<Response | undefined> =>
    response.status === 206 ? fetchFile(url, { method: "HEAD", headers, signal }) : response;
  const size = Number(
    response.headers.get("content-range")?.split("/")[1] ??
      (await whole())?.headers.get("content-length") ??
      Number.NaN,
  );
  if (!Number.isSafeInteger(size))
    throw new PlanrunError("hub_unreachable", `the server does not say how long ${url.split("?")[0]} is`);
  return { size, version: validatorOf(response), validator: validatorOf(response) };
}

async function urlSite(
  { source, revision, file }: ModelReference,
  base: string,
  { signal }: TransferOptions,
): Promise<Site> {
  const url = URL.canParse(source, base) ? new URL(source, base) : undefined;
  if (!url?.protocol.startsWith("http") || url.username || revision !== undefined)
    throw new PlanrunError(
      "model_unsupported",
      "in a browser, a model is a hub id, or an http or https URL with no user or revision",
    );
  const { folder, file: named } = folderOfUrl(url);
  const store = await Store.open(folder);
  const chosenFile = file ?? named;
  const urlOf = (name: string): string => `${folder}/${urlPathOf(name)}${url.search}`;
  const describe = (name: string): Promise<Description | null> =>
    store
      .remember(`file ${name}`, false, () => probe(urlOf(name), {}, signal))
      .catch((error: PlanrunError) => {
        // Object stores answer 403 for a missing file, to one who may not list them.
        if (error.code === "hub_denied" && name !== (chosenFile ?? "config.json")) return null;
        throw error;
      });
  return {
    label: folder,
    origin: { source: folder },
    chosenFile,
    store,
    headers: {},
    urlOf,
    describe,
    list: async () => [],
  };
}

interface Listing {
  readonly sha: string;
  readonly siblings: readonly {
    readonly rfilename: string;
    readonly size?: number;
    readonly lfs?: { readonly sha256?: string };
  }[];
}

async function hubSite(
  { repository, revision, tag }: NonNullable<ReturnType<typeof hubIdOf>>,
  chosenFile: string | undefined,
  { signal }: TransferOptions,
): Promise<Site> {
  const { hubEndpoint, hubToken } = settings;
  const headers: Record<string, string> = hubToken ? { authorization: `Bearer ${hubToken}` } : {};
  const store = await Store.open(`${hubEndpoint}/${repository}`);
  const { sha, siblings } = await store.remember(`revision ${revision}`, false, async (): Promise<Listing> => {
    const response = await fetchFile(
      `${hubEndpoint}/api/models/${repository}/revision/${encodeURIComponent(revision)}?blobs=true`,
      { headers, signal },
    );
    const listing: unknown = await response?.json().catch(() => null);
    if (isRecord(listing) && /^[0-9a-f]{40}$/.test(String(listing.sha)) && Array.isArray(listing.siblings))
      return { sha: String(listing.sha), siblings: listing.siblings };
    throw new PlanrunError("model_not_found", `the hub has no model ${repository} at ${quote(revision)}`, {
      hint: "a path on this site starts with ./ or /",
    });
  });
  const urlOf = (name: string): string => `${hubEndpoint}/${repository}/resolve/${sha}/${urlPathOf(name)}`;
  return {
    ...{ label: repository, origin: { source: repository, revision: sha }, chosenFile, tag, store, headers, urlOf },
    list: async () => siblings.map(({ rfilename }) => rfilename),
    async describe(name) {
      const entry = siblings.find(({ rfilename }) => rfilename === name);
      const size =
        entry &&
        (entry.size ??
          (await store.remember(`file ${sha} ${name}`, true, () => probe(urlOf(name), headers, signal)))?.size);
      return size === undefined ? null : { size, version: entry?.lfs?.sha256 ?? sha, sha256: entry?.lfs?.sha256 };
    },
  };
}

/** A name of the form org/repo is on the hub. Any other is a URL, which may be relative to `base`. */
export async function openModelFiles(
  reference: ModelReference,
  base: string | undefined,
  options: TransferOptions,
): Promise<ModelFiles> {
  const id = hubIdOf(reference);
  const { store, headers, urlOf, describe, ...site } = await (id
    ? hubSite(id, reference.file, options)
    : urlSite(reference, base ?? settings.base, options));
  const opened = new Map<string, Promise<RemoteFile | undefined>>();
  const open = (name: string): Promise<RemoteFile | undefined> => {
    const file =
      opened.get(name) ??
      describe(containedName(name)).then((found) =>
        found ? new RemoteFile(name, urlOf(name), headers, found, store) : undefined,
      );
    opened.set(name, file);
    return file;
  };
  return {
    ...site,
    isRemote: true,
    pathOf: urlOf,
    open,
    async read(name) {
      const file = await open(name);
      if (!file) return undefined;
      if (file.size > MAX_SMALL_FILE_BYTES)
        throw new PlanrunError(
          "file_unreadable",
          `${name} is larger than the limit of ${formatBytes(MAX_SMALL_FILE_BYTES)}`,
        );
      const bytes = new Uint8Array(file.size);
      await file.read(0, bytes);
      return bytes;
    },
    digest: async (name) => (await open(name))?.digest(),
    missingBytes: async (names) => sum((await Promise.all(names.map(open))).map((file) => file?.missingBytes ?? 0)),
    async fetch(names, own) {
      for (const name of names) await (await open(name))?.fetch(own);
    },
  };
}
