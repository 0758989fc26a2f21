import { expect, it, vi } from "vitest";
import { CPU } from "../support/devices.js";
import { modelPath, planFile, scratchFile } from "../support/models.js";
import { serve } from "../support/server.mjs";

const [REQUESTS, CLIENTS, SLOTS] = [2000, 16, 4];

it("2,000 requests with aborts, malformed bodies and overload leave no wrong answer, no stuck slot and flat memory", async () => {
  const hook = scratchFile("collect.cjs", "setInterval(gc, 200).unref();");
  const plan = planFile({
    model: modelPath("llama-tied"),
    device: CPU,
    limits: { batch: SLOTS, threads: 1, prefill_chunk_tokens: 8 },
  });
  const server = await serve(plan, ["--max-queue", "6", "--max-body", "16KiB"], {
    node: ["--expose-gc", "--require", hook],
  });
  const bodies = Array.from({ length: 23 }, (_, seed) => ({
    ...{
      prompt: `the quick brown fox ${"jumps ".repeat(seed % 5)}`,
      seed,
      temperature: seed % 3,
      max_tokens: 8 + seed,
    },
    ...(seed % 7 === 0 ? { response_format: { type: "json_object" } } : { ignore_eos: true }),
  }));
  async function ask(body, signal) {
    const response = await server.post("/v1/completions", body, { signal });
    const text = await response.text();
    const parts = body.stream
      ? text
          .split("\n\n")
          .slice(0, -2)
          .map((event) => event.slice(6))
      : [text];
    return response.ok ? parts.map((part) => JSON.parse(part).choices[0].text).join("") : response.status;
  }
  const expected = [];
  for (const body of bodies) expected.push(await ask(body));

  const counts = {};
  async function one(index) {
    const body = { ...bodies[index % 23], stream: index % 2 === 0 };
    const [given, right] = {
      3: ['{"prompt": [1,', 400],
      4: [{ prompt: "x".repeat(20_000) }, 413],
      5: [{ ...body, top_p: 7 }, 400],
    }[index % 13] ?? [body, expected[index % 23]];
    const signal = index % 5 === 0 ? AbortSignal.timeout(index % 40) : undefined;
    const answer = await ask(given, signal).catch((error) => (signal?.aborted ? "aborted" : error));
    expect([right, 429, "aborted"]).toContain(answer);
    const kind = answer === expected[index % 23] ? "answered" : answer;
    counts[kind] = (counts[kind] ?? 0) + 1;
    if (answer === 429) await new Promise((resume) => setTimeout(resume, 60));
  }
  const memory = [];
  for (let next = 0; next < REQUESTS; ) {
    const end = next + REQUESTS / 4;
    await Promise.all(
      Array.from({ length: CLIENTS }, async () => {
        while (next < end) await one(next++);
      }),
    );
    await vi.waitFor(async () => expect(await server.metric("planrun_requests_running")).toBe(0));
    await new Promise((resume) => setTimeout(resume, 1000));
    memory.push([
      await server.metric("nodejs_heap_size_used_bytes"),
      await server.metric("process_resident_memory_bytes"),
    ]);
  }
  console.log(
    counts,
    memory.map((sizes) => sizes.map((bytes) => (bytes / 2 ** 20).toFixed(1)).join(" ")),
  );
  for (const kind of ["answered", "aborted", 400, 413, 429]) expect(counts[kind]).toBeGreaterThan(20);
  expect(memory[3][0] - memory[1][0]).toBeLessThan(2 ** 20);
  expect(memory[3][1] / memory[1][1]).toBeLessThan(1.1);

  // Every slot still works: as many replies as there are slots all start before any ends.
  const order = [];
  const long = async () => {
    const response = await server.post("/v1/completions", {
      prompt: "a",
      max_tokens: 120,
      ignore_eos: true,
      stream: true,
    });
    order.push("start");
    await response.text();
    order.push("end");
  };
  await Promise.all(Array.from({ length: SLOTS }, long));
  expect([order.indexOf("end"), await server.stop(), server.log().trim().split("\n").length]).toEqual([SLOTS, 0, 1]);
});
