// What every engine does in its own process. Arguments: the model, the device, and a depth to decode at, or 0.
import { readFileSync } from "node:fs";

export const [modelPath, device] = process.argv.slice(2);
const depth = Number(process.argv[4]);

export const [PROMPT_TOKENS, NEW_TOKENS, CONTEXT_TOKENS] = [128, 32, 2304];

export const promptOf = (length) => Array.from({ length }, (_, index) => 259 + ((index * 7919) % 48000));

/** Times a stream of `count` tokens. */
async function timed(stream, promptTokens, count) {
  const [tokens, times] = [[], [performance.now()]];
  for await (const token of stream(promptOf(promptTokens), count)) {
    times.push(performance.now());
    if (tokens.push(token) === count) break;
  }
  return {
    tokens,
    firstToken: times[1],
    prefill: (1000 * promptTokens) / (times[1] - times[0]),
    decode: (1000 * (count - 1)) / (times.at(-1) - times[1]),
  };
}

/** `stream(prompt, count)` gives greedy tokens from an empty cache. The first run is the cold one, and warms the rest. */
export async function measure(stream) {
  const { firstToken } = await timed(stream, PROMPT_TOKENS, 8);
  const { tokens, prefill, decode } = await timed(stream, PROMPT_TOKENS, NEW_TOKENS);
  const deep = depth > 0 ? await timed(stream, depth, NEW_TOKENS) : {};
  // Not maxRSS, which starts from that of the parent process.
  const peak = /VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] / 1024;
  return { tokens, firstToken, prefill, decode, deepPrefill: deep.prefill, deepDecode: deep.decode, peak };
}
