import type { Host } from "../host/host.js";
import { readBasesFrom } from "../plan/execution-plan.js";

/** The host of the public API, which each of the package's entry points sets as it loads. */
export let host: Host;

export function useHost(given: Host): void {
  host = given;
  readBasesFrom(given.disk);
}
