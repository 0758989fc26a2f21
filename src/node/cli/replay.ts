import { MAX_RECORD_BYTES, parseRecord } from "../../engine/record/schema.js";
import { isGraphRecord, parseGraphRecord, replayGraph } from "../../engine/replay/graph-record.js";
import type { ReplayOptions } from "../../engine/replay/reopen.js";
import { type ReplayReport, replay } from "../../engine/replay/replay.js";
import { printable } from "../../host/text.js";
import { exampleDevices } from "../../plan/device-names.js";
import { nodeHost } from "../host.js";
import { EXIT, printJson, StatusLine } from "./terminal.js";

interface ReplayFlags {
  readonly model?: string;
  readonly device?: string;
  readonly json?: boolean;
}

function reportLines(report: ReplayReport, total: number): string[] {
  const { first_token_difference: parted, first_logits_difference: bits } = report;
  const lines = [...report.differences, ...report.notes.map((note) => `note: ${note}`)];
  if (bits !== null)
    lines.push(
      `the logits first differ at token ${bits}; the greatest differs by up to ${report.max_logit_difference.toPrecision(3)}`,
    );
  if (parted) {
    const gap = `its logit is ${Math.abs(parted.logit_gap).toPrecision(3)} ${parted.logit_gap < 0 ? "lower" : "higher"}`;
    lines.push(
      `the outputs part at token ${parted.position}: the record has ${parted.recorded}, and this run chose ${parted.replayed} (${gap})`,
    );
  }
  const exact = report.tokens_matched === total && bits === null ? ", and so do their logits, bit for bit" : "";
  return [
    ...lines,
    `${report.matches ? "replayed" : "differs"}: ${report.tokens_matched} of ${total} tokens match${exact}`,
  ];
}

async function replayEither(
  bytes: Uint8Array,
  path: string,
  options: ReplayOptions,
): Promise<[{ matches: boolean }, string[]]> {
  if (!isGraphRecord(bytes)) {
    const record = parseRecord(bytes, path);
    const report = await replay(nodeHost, record, options);
    return [report, reportLines(report, record.tokens.length)];
  }
  const report = await replayGraph(nodeHost, parseGraphRecord(bytes, path), options);
  const verdict = report.matches
    ? `replayed: the outputs match${report.exact ? ", bit for bit" : " closely"}`
    : "differs";
  return [report, [...report.differences, ...report.notes.map((note) => `note: ${note}`), verdict]];
}

export async function replayCommand(path: string, { model, device: selector, json }: ReplayFlags): Promise<void> {
  const [backend, name = exampleDevices(backend)[0]] = selector?.split("/") ?? [];
  const bytes = nodeHost.disk.read(path, MAX_RECORD_BYTES);
  const status = new StatusLine();
  const options: ReplayOptions = {
    model,
    device: selector === undefined ? undefined : { backend, device: name },
    onProgress: (progress) => status.progress(progress),
    onNotice: (message) => status.notice(message),
  };
  const [report, lines] = await replayEither(bytes, path, options).finally(() => status.clear());
  if (json) printJson(report);
  else console.log(lines.map(printable).join("\n"));
  if (!report.matches) process.exitCode = EXIT.refused;
}
