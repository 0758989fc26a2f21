import { basename } from "node:path";
import { explain } from "../../validate/explain/explanation.js";
import { explanationPage } from "../../validate/explain/html.js";
import { explanationText } from "../../validate/explain/text.js";
import { validate } from "../../validate/validated.js";
import { saveFile } from "../files.js";
import { nodeHost } from "../host.js";
import { diagnosticText, printJson } from "./terminal.js";

interface ExplainFlags {
  readonly model?: string;
  readonly profile?: string;
  readonly locked?: boolean;
  readonly json?: boolean;
  readonly html?: string;
}

export async function explainCommand(
  plan: string,
  { model, locked, profile, json, html }: ExplainFlags,
): Promise<void> {
  const explanation = await explain(
    await validate(nodeHost, plan, { profile, model: model ?? true, locked, onNotice: console.error }),
  );
  for (const found of explanation.diagnostics)
    if (found.code !== "device_skipped") console.error(diagnosticText(process.stderr, found));
  if (html !== undefined) await saveFile(html, explanationPage(explanation, basename(plan)));
  if (json) printJson(explanation);
  else process.stdout.write(explanationText(explanation));
}
