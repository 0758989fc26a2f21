/** The multipliers of MurmurHash3's finalizer. */
export const MIX_MULTIPLIERS = [0x85ebca6b, 0xc2b2ae35] as const;

function mix(input: number): number {
  let x = Math.imul(input ^ (input >>> 16), MIX_MULTIPLIERS[0]);
  x = Math.imul(x ^ (x >>> 13), MIX_MULTIPLIERS[1]);
  return (x ^ (x >>> 16)) >>> 0;
}

/** Keeps an all-zero input from mixing to zero. */
export const MIX_OFFSET = 0x9e3779b9;

/** Standard Gumbel noise for one token of one draw. Every backend computes the same bits. */
function gumbelNoise(draw: Draw, token: number): number {
  const stream = mix(mix(mix(draw.seedLow + MIX_OFFSET) ^ draw.seedHigh) + draw.position);
  const uniform = ((mix(mix(token + MIX_OFFSET) ^ stream) >>> 9) + 0.5) / 2 ** 23;
  return -Math.log(-Math.log1p(-uniform));
}

export interface Draw {
  readonly position: number;
  readonly topK: number;
  readonly seedLow: number;
  readonly seedHigh: number;
  readonly temperature: number;
  readonly topP: number;
  readonly minP: number;
  readonly repetitionPenalty: number;
}

/** The least score that survives top-k, top-p and min-p. */
function cutoff(scores: Float32Array, best: number, { topK, topP, minP, temperature }: Draw): number {
  let least = Number.NEGATIVE_INFINITY;
  const limited = topK > 0 && topK < scores.length;
  if (limited || topP < 1) {
    const sorted = scores.toSorted().reverse();
    if (limited) least = sorted[topK - 1];
    if (topP < 1) {
      const kept = sorted.filter((score) => score >= least);
      const weight = (score: number): number => Math.exp((score - best) / temperature);
      let missing = topP * kept.reduce((sum, score) => sum + weight(score), 0);
      for (const score of kept) {
        least = score;
        missing -= weight(score);
        if (missing <= 0) break;
      }
    }
  }
  return minP > 0 ? Math.max(least, best + temperature * Math.log(minP)) : least;
}

/** The `sample` op for one row, in plain code. `scores` is scratch space of the logits' size. */
export function chooseToken(logits: Float32Array, seen: Int32Array, draw: Draw, scores: Float32Array): number {
  const { temperature, repetitionPenalty } = draw;
  scores.set(logits);
  if (repetitionPenalty !== 1) {
    for (const token of seen)
      scores[token] = logits[token] > 0 ? logits[token] / repetitionPenalty : logits[token] * repetitionPenalty;
  }
  let chosen = 0;
  for (let token = 0; token < scores.length; token++) {
    if (!Number.isFinite(logits[token])) return -1;
    if (scores[token] > scores[chosen]) chosen = token;
  }
  if (temperature === 0) return chosen;

  const best = scores[chosen];
  const least = cutoff(scores, best, draw);
  let winning = Number.NEGATIVE_INFINITY;
  for (let token = 0; token < scores.length; token++) {
    if (scores[token] < least) continue;
    const noisy = (scores[token] - best) / temperature + gumbelNoise(draw, token);
    if (noisy > winning) [winning, chosen] = [noisy, token];
  }
  return chosen;
}
