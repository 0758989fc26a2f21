import { totalmem } from "node:os";
import { dirname, resolve } from "node:path";
import { setImmediate } from "node:timers/promises";
import type { Host } from "../host/host.js";
import { nodeCpu } from "./cpu.js";
import { readSmallFile } from "./files.js";
import { awaitGpu, gpus } from "./gpu.js";
import { openModelFiles } from "./model-files.js";

export const nodeHost: Host = {
  memoryBytes: Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY),
  cpu: nodeCpu,
  environment: (name) => process.env[name],
  resolvePath: (base, path) => resolve(base ?? "", path),
  folderOf: dirname,
  readFile: readSmallFile,
  openModel: openModelFiles,
  gpus,
  awaitGpu,
  yieldToEventLoop: () => setImmediate(),
};
