import { adapterProfile, isSoftwareAdapter } from "../host/adapter.js";
import { messageOf } from "../host/errors.js";
import type { GpuAdapterEntry } from "../host/host.js";

/** Finds Dawn's adapters. It has no call that lists them, and it picks one by a part of its name. */

/** Starts an instance of Dawn with these options. */
type Start = (options: readonly string[]) => Pick<GPU, "requestAdapter" | "wgslLanguageFeatures">;

/** Each puts the adapters in another order, and the first whose name fits is picked. */
const PREFERENCES = ["high-performance", "low-power"] as const;

/** An adapter's info has its name in lower case, with dashes for all other signs. */
const lettersOf = (name: string): string => name.toLowerCase().replace(/[^a-z0-9]/g, "");

/** The error for a name that no adapter has lists them all. SwiftShader goes last, since it is the slowest. */
async function namesOf(start: Start): Promise<string[]> {
  const listing = await start(["adapter=?"])
    .requestAdapter()
    .then(() => "", messageOf);
  const names = new Set(
    [...listing.matchAll(/backend: '(?:vulkan|metal|d3d12)', name: '(.*)'/g)].map(([, name]) => name),
  );
  return [...names].sort((a, b) => Number(a.includes("SwiftShader")) - Number(b.includes("SwiftShader")));
}

/** `hidden` are the names that always lead to another adapter, as "RTX 4070" does to an "RTX 4070 Ti" that comes before it. */
export async function listAdapters(start: Start): Promise<{ adapters: GpuAdapterEntry[]; hidden: string[] }> {
  const names = await namesOf(start);
  const [adapters, hidden]: [GpuAdapterEntry[], string[]] = [[], []];
  const counts = { gpu: 0, software: 0 };
  // If the error's words have changed, the default adapter is still found.
  for (const name of names.length > 0 ? names : [undefined]) {
    const instance = start(name === undefined ? [] : [`adapter=${name}`]);
    const rivals = names.filter((other) => other !== name && other.includes(name as string)).map(lettersOf);
    const request = async (): Promise<GPUAdapter | undefined> => {
      for (const powerPreference of rivals.length > 0 ? PREFERENCES : PREFERENCES.slice(0, 1)) {
        const adapter = await instance.requestAdapter({ powerPreference }).catch(() => null);
        if (adapter && !rivals.includes(lettersOf(adapter.info.device))) return adapter;
      }
      return undefined;
    };
    // An adapter gives one device, so each after the first needs a request of its own.
    let unused = await request();
    if (!unused && rivals.length > 0) hidden.push(name as string);
    // Dawn's null backend runs nothing, and has no vendor.
    if (!unused || (name === undefined && !unused.info.vendor)) continue;
    const kind = isSoftwareAdapter(unused, name ?? unused.info.device) ? "software" : "gpu";
    adapters.push({
      profile: adapterProfile(unused, `${kind}:${counts[kind]++}`, instance.wgslLanguageFeatures),
      async requestAdapter() {
        const first = unused;
        unused = undefined;
        const adapter = first ?? (await request());
        if (!adapter) throw new Error(`the adapter ${name ?? "of this machine"} has gone`);
        return adapter;
      },
    });
  }
  return { adapters, hidden };
}
