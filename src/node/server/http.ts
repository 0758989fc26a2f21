import type { IncomingMessage, ServerResponse } from "node:http";
import type { z } from "zod/v3";
import { messageOf, PlanrunError } from "../../host/errors.js";
import { decodeText, formatBytes } from "../../host/text.js";
import { dotted } from "../../plan/diagnostic.js";
import { findingsOf } from "../../plan/issues.js";

/** Reading requests and writing answers, in OpenAI's shapes. */

export class HttpError extends Error {
  readonly status: number;
  readonly code: string;
  readonly param: string | null;

  constructor(status: number, code: string, message: string, param: string | null = null) {
    super(message);
    this.status = status;
    this.code = code;
    this.param = param;
  }
}

export function unsupported(param: string, reason: string): never {
  throw new HttpError(400, "unsupported_parameter", `${param} ${reason}`, param);
}

export function httpErrorOf(error: unknown): HttpError {
  if (error instanceof HttpError) return error;
  const { code = "internal", hint } = error instanceof PlanrunError ? error : {};
  const message = messageOf(error) + (hint ? ` (${hint})` : "");
  if (code === "context_exceeded") return new HttpError(400, "context_length_exceeded", message);
  return new HttpError(code === "input_invalid" ? 400 : 500, code, message);
}

export function errorBody({ status, code, message, param }: HttpError): object {
  const named = { 401: "authentication_error", 403: "permission_error", 429: "rate_limit_error" }[status];
  return { error: { message, type: named ?? (status < 500 ? "invalid_request_error" : "server_error"), param, code } };
}

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  const text = JSON.stringify(body);
  response
    .writeHead(status, { "content-type": "application/json", "content-length": Buffer.byteLength(text) })
    .end(text);
}

/** A server-sent event. The first sends the headers, so that a fault before it still gets its status. */
export function sendEvent(response: ServerResponse, data: object | "[DONE]"): void {
  if (!response.headersSent)
    response.writeHead(200, {
      "content-type": "text/event-stream",
      "cache-control": "no-cache",
      "x-accel-buffering": "no",
    });
  response.write(`data: ${typeof data === "string" ? data : JSON.stringify(data)}\n\n`);
}

const MAX_DEPTH = 128;

function isTooDeep(value: unknown, depth = 0): boolean {
  return (
    typeof value === "object" &&
    value !== null &&
    (depth === MAX_DEPTH || Object.values(value).some((inner) => isTooDeep(inner, depth + 1)))
  );
}

function readBytes(request: IncomingMessage, maxBytes: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const parts: Buffer[] = [];
    let size = 0;
    const check = (bytes: number): boolean => {
      if (bytes > maxBytes)
        reject(new HttpError(413, "body_too_large", `the body is larger than the limit of ${formatBytes(maxBytes)}`));
      return bytes <= maxBytes;
    };
    if (!check(Number(request.headers["content-length"] ?? 0))) return;
    request.on("data", (part: Buffer) => {
      size += part.length;
      if (check(size)) parts.push(part);
    });
    request.on("end", () => resolve(Buffer.concat(parts))).on("error", reject);
  });
}

export async function readJson(request: IncomingMessage, maxBytes: number): Promise<unknown> {
  const bytes = await readBytes(request, maxBytes);
  let value: unknown;
  try {
    value = JSON.parse(decodeText(bytes));
  } catch (error) {
    throw new HttpError(400, "invalid_json", `the body is not JSON: ${messageOf(error)}`);
  }
  if (isTooDeep(value)) throw new HttpError(400, "invalid_json", `the body nests deeper than ${MAX_DEPTH} levels`);
  return value;
}

export function parseBody<Schema extends z.ZodTypeAny>(schema: Schema, body: unknown): z.output<Schema> {
  const result = schema.safeParse(body);
  if (result.success) return result.data;
  const [{ code, message, hint, path }] = findingsOf(result.error, schema, body);
  const param = path.length > 0 ? dotted(path) : null;
  if (code === "unknown_key") unsupported(param as string, "is not a parameter that this server supports");
  throw new HttpError(
    400,
    code,
    param ? message + (hint ? ` (${hint})` : "") : "the body must be a JSON object",
    param,
  );
}
