export interface TokenLogprob {
  readonly token: number;
  /** By the model's own logits, before any sampling setting. */
  readonly logprob: number;
}

export interface Logprobs {
  readonly logprob: number;
  /** The likeliest tokens, best first. */
  readonly top: readonly TokenLogprob[];
}

export const MAX_TOP_LOGPROBS = 20;

export function logprobsOf(logits: Float32Array, chosen: number, count: number): Logprobs {
  const top = [0];
  const kept = Math.max(1, count);
  for (let token = 1; token < logits.length; token++) {
    if (top.length === kept && logits[token] <= logits[top[kept - 1]]) continue;
    top.splice(top.findLastIndex((other) => logits[other] >= logits[token]) + 1, 0, token);
    top.length = Math.min(top.length, kept);
  }
  const best = logits[top[0]];
  let total = 0;
  for (let token = 0; token < logits.length; token++) total += Math.exp(logits[token] - best);
  const logprobOf = (token: number): number => logits[token] - best - Math.log(total);
  return {
    logprob: logprobOf(chosen),
    top: top.slice(0, count).map((token) => ({ token, logprob: logprobOf(token) })),
  };
}
