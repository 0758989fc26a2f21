import { load } from "../../src/engine/tasks/load.js";
import { nodeHost } from "../../src/node/host.js";
import { validatePlan } from "../../src/node/index.js";
import { writeCheckpoint } from "./checkpoints.mjs";
import { GREEDY, planOf, scratchFolder } from "./models.js";

export const DENSE = { layers: 7, hidden: 32, mlp: 96, heads: 2, vocabulary: 67, context: 64 };
export const ROUTED = { ...DENSE, layers: 4, mlp: 32, experts: 6, active: 2 };
export const checkpoint = (shape, options) => writeCheckpoint(scratchFolder(), shape, options);

export const fromDisk = (device_budget_bytes, host_budget_bytes = 0, host_lookahead = 1, background_queue = 1) => ({
  mode: "dense_disk_stream",
  device_budget_bytes,
  host_budget_bytes,
  host_lookahead: host_budget_bytes && host_lookahead,
  background_queue: host_budget_bytes && background_queue,
});

/** The least figure that validation gives for the budget that `keys` sets too low. */
export function leastFor(model, keys) {
  return validatePlan(planOf(keys), { model }).then(
    () => Promise.reject(new Error("the plan was accepted")),
    ({ diagnostics: [{ message }] }) => Number(/least that would do is (\d+)/.exec(message)[1]),
  );
}

export const PROMPT = Array.from({ length: 21 }, (_, at) => (7 * at + 3) % 60);

export async function withLoaded(model, keys, use, { host = nodeHost, ...options } = {}) {
  const limits = { prefill_chunk_tokens: 8, context_tokens: 48, ...keys.limits };
  const session = await load(host, planOf({ ...keys, limits }), { model, ...options });
  try {
    return await use(session);
  } finally {
    await session.dispose();
  }
}

/** A reply, with the checksums of the logits of every step. */
export async function replyOf(session, options = {}) {
  const { tokens, logits, record, stats } = await session.generate(PROMPT, {
    ...GREEDY,
    maxTokens: 5,
    logits: true,
    reuse: "none",
    ...options,
  }).result;
  return { values: { tokens, logits, checksums: record.logits.checksums }, stats };
}
