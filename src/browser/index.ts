import { useHost } from "../engine/current-host.js";
import { browserHost } from "./host.js";

useHost(browserHost);

export * from "../engine/api.js";
export * from "../engine/exports.js";
export { loadModelInWorker, type WorkerOptions, type WorkerSession } from "./in-worker.js";
export { type BrowserSettings, configureBrowser } from "./settings.js";
