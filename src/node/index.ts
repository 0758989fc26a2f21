import { useHost } from "../engine/current-host.js";
import { nodeHost } from "./host.js";

useHost(nodeHost);

export * from "../engine/api.js";
export * from "../engine/exports.js";
