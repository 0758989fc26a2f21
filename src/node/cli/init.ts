import { type InitOptions, initPlan } from "../../advise/init.js";
import { nodeHost } from "../host.js";

export async function initCommand(flags: InitOptions): Promise<void> {
  process.stdout.write(await initPlan(nodeHost, { ...flags, onNotice: console.error }));
}
