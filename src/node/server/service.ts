import { basename } from "node:path";
import { validateHere } from "../../engine/load.js";
import { publicPlan } from "../../engine/record/recorder.js";
import { openModelSession, type SessionOptions } from "../../engine/session.js";
import { isUrl } from "../../host/text.js";
import { explain } from "../../validate/explain/explanation.js";
import { demandModel } from "../../validate/stages.js";
import { validate } from "../../validate/validated.js";
import { nodeHost } from "../host.js";
import { chat } from "./chat.js";
import { complete } from "./completions.js";
import type { Service } from "./server.js";

/** Loads a plan's model for the server. */
export async function openService(
  path: string,
  given: string | undefined,
  options: SessionOptions,
): Promise<Service & { dispose(): Promise<void> }> {
  const validated = await validateHere(nodeHost, path, options);
  const { plan } = validated;
  const model = await demandModel(nodeHost, plan, given ?? true, options);
  const session = await openModelSession(nodeHost, validated, model, options);
  const { label, isRemote, chosenFile } = model.files;
  let explained: Promise<object> | undefined;
  return {
    name: isRemote && !isUrl(label) ? label : (chosenFile ?? basename(label)),
    model,
    width: session.width,
    handlers: {
      "/v1/chat/completions": (call) => chat(session, call),
      "/v1/completions": (call) => complete(session, call),
    },
    async describe() {
      explained ??= validate(nodeHost, plan, { profile: "local", model }).then(explain);
      const { device, fallbacks } = session;
      return {
        ...(await explained),
        plan: publicPlan(plan),
        diagnostics: [],
        running: { device, fallbacks },
        model_file: model.chosenFile,
      };
    },
    dispose: () => session.dispose(),
  };
}
