import { setImmediate as nextTurn } from "node:timers/promises";
import { adapterProfile, isSoftwareAdapter } from "../host/adapter.js";
import { messageOf } from "../host/errors.js";
import type { GpuAdapterEntry, GpuInventory } from "../host/host.js";
import { nodeCpu } from "./cpu.js";
import { packagePath } from "./package.js";
import { prepareVulkan } from "./vulkan.js";

/** The process crashes if an instance is collected while one of its devices lives, so all are held here. */
const instances: GPU[] = [];

const INSTALL_SCRIPT = packagePath("scripts/install-drivers.sh");

const ADVICE =
  process.platform === "linux"
    ? `For a GPU, install its Vulkan driver. With no GPU, use cpu/cpu:0; or for a software adapter, run \`bash ${INSTALL_SCRIPT}\``
    : "Install or update the GPU's driver";

/** What Dawn's prebuilt library needs of each system. The loader's own error names only a symbol or a file. */
const NEEDS: Partial<Record<NodeJS.Platform, string>> = {
  darwin: "macOS 26, for which it is built; before macOS 15 it cannot load",
  linux: "glibc 2.34 or later, which Alpine lacks",
  win32: "the Microsoft Visual C++ Redistributable",
};

export function loaderAdvice(error: unknown, platform = process.platform): string {
  const needs = NEEDS[platform] ?? "Linux, macOS or Windows";
  return `The webgpu package did not load. It needs ${needs}; cpu/cpu:0 works without it. The loader said: ${messageOf(error).split("\n")[0]}`;
}

async function discover(): Promise<GpuInventory> {
  const quietly = await prepareVulkan();
  let create: (options: string[]) => GPU;
  try {
    ({ create } = await import("webgpu"));
  } catch (error) {
    return { adapters: [], advice: loaderAdvice(error) };
  }
  const requester = (name: string): (() => Promise<GPUAdapter | null>) => {
    // Dawn would round timestamps to 65 microseconds, which is longer than most kernels take.
    const instance = quietly(() => create([`adapter=${name}`, "disable-dawn-features=timestamp_quantization"]));
    instances.push(instance);
    return async () => quietly(() => instance.requestAdapter({ powerPreference: "high-performance" }));
  };
  // Dawn has no call that lists adapters, but the error for a name that none has does.
  const listing = await requester("?")().then(() => "", messageOf);
  const names = new Set(
    [...listing.matchAll(/backend: '(?:vulkan|metal|d3d12)', name: '(.*)'/g)].map(([, name]) => name),
  );

  const adapters: GpuAdapterEntry[] = [];
  const counts = { gpu: 0, software: 0 };
  const isSlow = (name: string): number => Number(name.includes("SwiftShader"));
  for (const name of [...names].sort((a, b) => isSlow(a) - isSlow(b))) {
    const request = requester(name);
    let unused = await request().catch(() => null);
    if (!unused) continue;
    const kind = isSoftwareAdapter(unused, name) ? "software" : "gpu";
    adapters.push({
      profile: adapterProfile(unused, `${kind}:${counts[kind]++}`, instances[0].wgslLanguageFeatures),
      async requestAdapter() {
        const first = unused;
        unused = null;
        const adapter = first ?? (await request());
        if (!adapter) throw new Error(`the adapter ${name} has gone`);
        return adapter;
      },
    });
  }
  const listed = process.env.VK_DRIVER_FILES
    ? ". VK_DRIVER_FILES is set, so only the drivers that it lists are used"
    : "";
  return { adapters, advice: ADVICE + listed };
}

let inventory: Promise<GpuInventory> | undefined;

export function gpus(): Promise<GpuInventory> {
  inventory ??= discover();
  return inventory;
}

const sleeper = nodeCpu.sharedMemory ? new Int32Array(new SharedArrayBuffer(4)) : undefined;
/** In milliseconds. A wait shorter than this is spun through, for the sake of latency on hardware. */
const SPIN = 2;
const LONGEST_NAP = 2;

/**
 * Dawn polls on every turn of the event loop, which takes a core from a software adapter. So a long wait naps between
 * turns, for a small share of the time waited so far.
 */
export async function awaitGpu<T>(work: Promise<T>): Promise<T> {
  let settled = false;
  const stop = (): void => {
    settled = true;
  };
  work.then(stop, stop);
  const started = performance.now();
  for (await nextTurn(); !settled; await nextTurn()) {
    const waited = performance.now() - started;
    if (sleeper && waited > SPIN) Atomics.wait(sleeper, 0, 0, Math.min(waited / 32, LONGEST_NAP));
  }
  return work;
}
