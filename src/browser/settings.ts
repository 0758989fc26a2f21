import { PlanrunError } from "../host/errors.js";
import { demandKeys } from "../host/options.js";

export interface BrowserSettings {
  /** The most that models take of the origin's Cache Storage. 0 keeps nothing. Default: 4 GiB. */
  readonly cacheBytes?: number;
  /** Default: https://huggingface.co. */
  readonly hubEndpoint?: string;
  /** Whoever loads the page can read it. */
  readonly hubToken?: string;
}

export const settings = {
  cacheBytes: 2 ** 32,
  hubEndpoint: "https://huggingface.co",
  hubToken: "",
  base: globalThis.document?.baseURI ?? globalThis.location?.href,
};

/** For all later loads, those in workers too. */
export function configureBrowser(given: BrowserSettings): void {
  demandKeys("configureBrowser", given, ["cacheBytes", "hubEndpoint", "hubToken"]);
  const { cacheBytes = settings.cacheBytes, hubEndpoint = settings.hubEndpoint, hubToken = settings.hubToken } = given;
  if (!(typeof cacheBytes === "number" && cacheBytes >= 0))
    throw new PlanrunError("input_invalid", "cacheBytes must be a number of bytes");
  Object.assign(settings, { cacheBytes, hubEndpoint: hubEndpoint.replace(/\/+$/, ""), hubToken });
}
