import { useHost } from "../api/current-host.js";
import { browserHost } from "./host.js";

useHost(browserHost);

export * from "../api/exports.js";
export * from "../api/functions.js";
export { loadModelInWorker, type WorkerOptions, type WorkerSession } from "./in-worker.js";
export { type BrowserSettings, configureBrowser } from "./settings.js";
