import { expect, it } from "vitest";
import { agree } from "../src/engine/ranks/world.js";
import { isRefusal } from "../src/host/errors.js";

/** What each rank's `agree` ends with, where a message is handed over in memory. */
function outcomesOf(beliefs) {
  const sent = [];
  const transportOf = (rank) => ({
    size: beliefs.length,
    send: (_to, _tag, message) => {
      sent[rank] = message;
    },
    receive: (from) => Promise.resolve().then(() => sent[from]),
  });
  return Promise.all(beliefs.map((own, rank) => agree(transportOf(rank), own).catch((error) => error)));
}

it("lets ranks that believe the same go on", async () => {
  expect(await outcomesOf([{ plan: 1 }, { plan: 1 }])).toEqual([undefined, undefined]);
});

it("refuses on every rank, with the code ranks_disagree, if two differ", async () => {
  const errors = await outcomesOf([{ plan: 1 }, { plan: 2 }]);
  expect(errors.map((error) => [error.code, isRefusal(error), error.message])).toEqual(
    Array(2).fill(["ranks_disagree", true, "ranks 0 and 1 differ in their plan"]),
  );
});
