import { totalmem } from "node:os";
import { setImmediate } from "node:timers/promises";
import type { Host } from "../host/host.js";
import { readBasesFrom } from "../plan/execution-plan.js";
import { nodeCpu } from "./cpu.js";
import { nodeDisk } from "./disk.js";
import { awaitGpu, gpus } from "./gpu.js";
import { openModelFiles } from "./model-files.js";
import { VERSION } from "./package.js";

readBasesFrom(nodeDisk);

export const nodeHost: Host = {
  version: VERSION,
  memoryBytes: Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY),
  cpu: nodeCpu,
  disk: nodeDisk,
  environment: (name) => process.env[name],
  openModel: openModelFiles,
  gpus,
  awaitGpu,
  yieldToEventLoop: () => setImmediate(),
};
