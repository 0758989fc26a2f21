import type { Choice, Sequence } from "../kv/sequence.js";
import type { Sampling } from "../settings.js";
import type { Drafter } from "./drafters.js";

export interface DraftStats {
  proposed: number;
  accepted: number;
  /** Steps of the model. */
  rounds: number;
  /** Tokens that were drafted while the model verified. */
  lookahead_reused: number;
  lookahead_discarded: number;
}

export interface Drafting {
  readonly drafter: Drafter;
  readonly maxTokens: number;
  readonly lookahead?: "always" | "adaptive";
}

/** The blocks that adaptive lookahead tries before it may give up. */
const TRIAL_BLOCKS = 4;

/**
 * The verify loop of one reply. The model chooses the token after each row of a draft as it would have without one, by
 * noise that depends on seed, position and token alone, and a drafted token stands if it is that choice. So every token
 * is the model's own sample, under any setting. For a drafter that is certain this is the usual rejection rule; one that
 * samples shares the noise, and is accepted at least (1 - d) / (1 + d) of the time, where d is their total variation.
 */
export class Speculation {
  readonly stats: DraftStats = { proposed: 0, accepted: 0, rounds: 0, lookahead_reused: 0, lookahead_discarded: 0 };
  #blocksTried = 0;
  /** The next draft, if lookahead made it. */
  #ready: number[] | undefined;

  /** `tokens` ends with the last choice, which `target` does not hold yet. Gives from 1 to `room` more. */
  async round(
    target: Sequence,
    { drafter, maxTokens, lookahead }: Drafting,
    tokens: readonly number[],
    room: number,
    sampling: Sampling,
    options: { readonly logits?: boolean; readonly checkpoint: () => void },
  ): Promise<Choice[]> {
    const { stats } = this;
    const most = Math.min(maxTokens, room - 1, target.roomAtFrequency - 1);
    const ready = this.#ready?.slice(0, Math.max(0, most));
    this.#ready = undefined;
    const draft = ready ?? (most > 0 ? await drafter.propose(tokens, most, sampling, options.checkpoint) : []);

    const hasGivenUp =
      lookahead === "adaptive" &&
      this.#blocksTried >= TRIAL_BLOCKS &&
      stats.lookahead_discarded > stats.lookahead_reused;
    // The first token ahead is a guess at the one that a fully accepted round yields.
    const further = lookahead && !hasGivenUp && draft.length > 0 ? Math.min(maxTokens + 1, room - draft.length - 1) : 0;
    const ahead =
      further > 1 ? drafter.propose([...tokens, ...draft], further, sampling, options.checkpoint) : undefined;
    const verified = target.verify([tokens[tokens.length - 1], ...draft], sampling, { logits: options.logits });
    await Promise.allSettled([ahead, verified]);
    const [choiceAt, guesses] = await Promise.all([verified, ahead]);

    const choices = [choiceAt(0)];
    while (choices.length <= draft.length && this.accepts(draft[choices.length - 1], choices))
      choices.push(choiceAt(choices.length));
    target.keep(tokens.length + choices.length - 1);
    stats.rounds++;
    stats.proposed += draft.length;
    stats.accepted += choices.length - 1;
    if (guesses) {
      this.#blocksTried++;
      if (choices.length > draft.length && guesses[0] === choices[draft.length].token) this.#ready = guesses.slice(1);
      stats[this.#ready ? "lookahead_reused" : "lookahead_discarded"] += guesses.length;
    }
    return choices;
  }

  /** Whether a drafted token is the last of these choices. */
  accepts(drafted: number, choices: Choice[]): boolean {
    return drafted === choices[choices.length - 1].token;
  }
}
