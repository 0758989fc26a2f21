import { validateHere } from "../../engine/tasks/load.js";
import { type Perplexity, perplexity } from "../../engine/tasks/perplexity.js";
import { PlanrunError } from "../../host/errors.js";
import { deviceName } from "../../host/profile.js";
import { decodeText, formatBytes } from "../../host/text.js";
import type { ExecutionPlan } from "../../plan/execution-plan.js";
import { demandModel } from "../../validate/stages.js";
import { nodeHost } from "../host.js";
import { printJson } from "./terminal.js";
import { type ModelFlags, withStatus } from "./with-session.js";

interface PerplexityFlags extends ModelFlags {
  readonly text: string;
  readonly maxTokens?: number;
  readonly compare?: boolean;
  readonly json?: boolean;
}

const MAX_TEXT_BYTES = 16 * 2 ** 20;

function readText(path: string): string {
  const bytes = nodeHost.disk.read(path, MAX_TEXT_BYTES);
  try {
    return decodeText(bytes).replace(/\r\n?/g, "\n");
  } catch {
    throw new PlanrunError("file_unreadable", `${path} is not UTF-8 or UTF-16 text`);
  }
}

export async function perplexityCommand(path: string, flags: PerplexityFlags): Promise<void> {
  const text = readText(flags.text);
  await withStatus(async (reporting, status) => {
    const options = { ...reporting, locked: flags.locked, maxTokens: flags.maxTokens };
    const { plan } = await validateHere(nodeHost, path, options);
    const model = await demandModel(nodeHost, plan, flags.model ?? true, options);
    const measure = (under: ExecutionPlan): Promise<Perplexity> =>
      perplexity(nodeHost, under, model, text, {
        ...options,
        onScored: (scored, total) => status.bar(scored / total, `${scored} of ${total} tokens scored`),
      });
    const own = await measure(plan);
    const baseline = flags.compare
      ? await measure(plan.withWeightTransformation({ mode: "preserve_checkpoint" }))
      : undefined;
    status.clear();
    if (flags.json) return printJson({ ...own, ...(baseline && { baseline }) });
    const line = (result: Perplexity): string =>
      `${result.perplexity.toFixed(4)}, with ${formatBytes(result.device_weight_bytes)} of weights on ${deviceName(result.device)}`;
    console.log(`perplexity  ${line(own)}`);
    if (baseline) {
      const change = 100 * (own.perplexity / baseline.perplexity - 1);
      console.log(`checkpoint  ${line(baseline)}\nchange      ${change < 0 ? "" : "+"}${change.toFixed(2)}%`);
    }
    console.log(`tokens      ${own.tokens}, in windows of ${own.context_tokens}`);
  });
}
