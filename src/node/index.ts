import { useHost } from "../api/current-host.js";
import { nodeHost } from "./host.js";

useHost(nodeHost);

export * from "../api/exports.js";
export * from "../api/functions.js";
