import type { ServerResponse } from "node:http";
import type { GenerationResult, Reply, ReplyChunk } from "../../engine/tasks/generation/reply.js";
import type { ModelSession } from "../../engine/tasks/generation/session.js";
import { sendEvent, sendJson } from "./http.js";
import type { CommonBody } from "./requests.js";

/** One request to the model, and what the server gives its handler. */
export interface Call {
  readonly id: string;
  /** Which API key it came with. */
  readonly client: number;
  readonly model: string;
  readonly body: unknown;
  readonly response: ServerResponse;
  /** Aborts when the client has gone. */
  readonly signal: AbortSignal;
  onFirstToken(): void;
  /** Before the client hears of the end, so that its record is there by then. */
  onResult(result: GenerationResult): Promise<void>;
}

/** What differs between the two kinds of completion. */
export interface Shape {
  readonly object: string;
  readonly chunkObject: string;
  /** The fields of a streamed choice that comes before all others. */
  readonly opening?: object;
  /** The fields of a streamed choice for this token, if there is anything to say. */
  stream(chunk: ReplyChunk): object | undefined;
  /** The last streamed choice, and the whole one. */
  finish(reason: string): { readonly last: object; readonly whole: object };
}

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export function tokenEntry(
  { prompter }: ModelSession,
  token: number,
  logprob: number,
): { token: string; logprob: number; bytes: number[] } {
  const bytes = prompter.bytesOf(token);
  return { token: decoder.decode(bytes), logprob, bytes: [...bytes] };
}

/** A whole answer is made of the very chunks that a streamed one sends. */
export async function answer(
  call: Call,
  { stream, stream_options }: CommonBody,
  reply: Reply,
  shape: Shape,
): Promise<void> {
  const { id, model, response } = call;
  const head = { id, created: Math.floor(Date.now() / 1000), model };
  const hasUsage = stream_options?.include_usage;
  const choicesOf = (fields: object): object[] => [{ index: 0, logprobs: null, finish_reason: null, ...fields }];
  const send = (fields: object): void =>
    sendEvent(response, { ...head, object: shape.chunkObject, ...(hasUsage && { usage: null }), ...fields });
  const sendChoice = (fields: object): void => {
    if (shape.opening && !response.headersSent) send({ choices: choicesOf(shape.opening) });
    send({ choices: choicesOf(fields) });
  };
  let count = 0;
  for await (const chunk of reply) {
    if (count++ === 0) call.onFirstToken();
    const fields = shape.stream(chunk);
    if (stream && fields) sendChoice(fields);
  }
  const result = await reply.result;
  await call.onResult(result);
  const { prompt_tokens, tokens, stats, finish_reason } = result;
  const usage = {
    prompt_tokens: prompt_tokens.length,
    completion_tokens: tokens.length,
    total_tokens: prompt_tokens.length + tokens.length,
    prompt_tokens_details: { cached_tokens: stats.cached_prompt_tokens },
  };
  const { last, whole } = shape.finish(finish_reason);
  if (!stream) return sendJson(response, 200, { ...head, object: shape.object, choices: choicesOf(whole), usage });
  sendChoice(last);
  if (hasUsage) send({ choices: [], usage });
  sendEvent(response, "[DONE]");
  response.end();
}
