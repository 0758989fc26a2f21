import { Counter, collectDefaultMetrics, exponentialBuckets, Gauge, Histogram, Registry } from "prom-client";
import type { GenerationResult } from "../../engine/tasks/generation/reply.js";

export class Metrics {
  readonly registry = new Registry();
  readonly #common = (name: string, help: string) => ({ name: `planrun_${name}`, help, registers: [this.registry] });
  readonly requests = new Counter({
    ...this.#common("requests_total", "Requests, by route and status. 499: the client left."),
    labelNames: ["route", "status"],
  });
  readonly firstToken = new Histogram({
    ...this.#common("first_token_seconds", "From a request to its first token."),
    buckets: exponentialBuckets(0.01, 2, 14),
  });
  readonly duration = new Histogram({
    ...this.#common("reply_seconds", "From a request to its last token."),
    buckets: exponentialBuckets(0.05, 2, 14),
  });
  readonly #tokens = new Counter({
    ...this.#common("tokens_total", "Tokens of finished replies: prompt, cached (part of prompt) and completion."),
    labelNames: ["kind"],
  });
  readonly #peak = new Gauge(this.#common("device_peak_bytes", "The most device memory in use, on the fullest rank."));

  constructor(load: () => { readonly running: number; readonly waiting: number }) {
    collectDefaultMetrics({ register: this.registry });
    for (const state of ["running", "waiting"] as const) {
      const gauge: Gauge = new Gauge({
        ...this.#common(`requests_${state}`, `Requests that are ${state}.`),
        collect: () => gauge.set(load()[state]),
      });
    }
  }

  count({ prompt_tokens, tokens, stats }: GenerationResult): void {
    this.#tokens.inc({ kind: "prompt" }, prompt_tokens.length);
    this.#tokens.inc({ kind: "cached" }, stats.cached_prompt_tokens);
    this.#tokens.inc({ kind: "completion" }, tokens.length);
    this.#peak.set(stats.device_peak_bytes);
  }
}
