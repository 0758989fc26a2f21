import { execFileSync, spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, it } from "vitest";
import real from "../fixtures/real.json";
import { CLI, planrunJson } from "../support/cli.js";
import { CPU, REFERENCE, WEBGPU } from "../support/devices.js";
import { familyPath } from "../support/families.js";
import { editedModel, flipBit, modelPath, planFile, scratchFile, scratchFolder } from "../support/models.js";
import { MPIEXEC } from "../support/mpi.mjs";
import { checkpoint, DENSE, PROMPT } from "../support/residency.js";

/** Starts a rank for each list of arguments to Node. `onOutput` is called when the job first writes to stdout. */
function job(ranks, { env = {}, onOutput, prefixOf = () => [] } = {}) {
  const programs = ranks
    .flatMap((args, rank) => [":", "-n", "1", ...prefixOf(rank), process.execPath, ...args])
    .slice(1);
  const child = spawn(MPIEXEC[0], [...MPIEXEC.slice(1), ...programs], {
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
    timeout: 120_000,
  });
  const output = { stdout: "", stderr: "" };
  for (const name of Object.keys(output))
    child[name].setEncoding("utf8").on("data", (text) => {
      output[name] += text;
    });
  if (onOutput) child.stdout.once("data", onOutput);
  const started = performance.now();
  return new Promise((done) =>
    child.on("close", (status) => done({ status, seconds: (performance.now() - started) / 1000, ...output })),
  );
}
const times = (count, args) => Array.from({ length: count }, () => args);

async function jobJson(count, args, options) {
  const { status, stdout, stderr } = await job(times(count, [CLI, ...args, "--json"]), options);
  expect(status, stderr).toBe(0);
  return JSON.parse(stdout);
}

const ASK = ["--tokens", String(PROMPT), "--temperature", "0.9", "--seed", "3", "--max-tokens", "8", "--ignore-eos"];

it.each([
  [
    "qwen3_moe",
    4,
    { topology: { tensor: 2, expert: 2 }, rank_devices: [CPU, WEBGPU, REFERENCE, CPU], expert_cache: {} },
  ],
  [
    "qwen3_5_text",
    4,
    {
      topology: { pipeline: 2, data: 2 },
      drafting: { mode: "external", model: familyPath("llama"), max_draft_tokens: 2 },
    },
  ],
])(
  "%s in %i processes gives the bits that it gives in one, and its record replays either way",
  async (family, count, keys) => {
    const plan = planFile({ model: familyPath(family), limits: { prefill_chunk_tokens: 8, threads: 1 }, ...keys });
    const record = join(scratchFolder(), "run.json");
    const { logits, tokens, stats } = await planrunJson(["generate", plan, ...ASK, "--logits"]);
    const spread = await jobJson(count, ["generate", plan, ...ASK, "--logits", "--record", record]);
    expect(spread).toMatchObject({ logits, tokens, stats: { ranks: stats.ranks } });
    expect(await planrunJson(["replay", record])).toMatchObject({ matches: true });
    expect(await jobJson(count, ["replay", record])).toMatchObject({ matches: true });
  },
);

describe("a real model", () => {
  const model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  const { prompt, chat, tokens } = real.models[model][0];
  const generate = (topology) => [
    "generate",
    planFile({ model, device: CPU, topology }),
    ...(chat ? ["--chat", chat] : ["--prompt", prompt]),
    ...["--temperature", "0", "--max-tokens", "32", "--ignore-eos"],
  ];

  it.each([{ tensor: 2 }, { pipeline: 2 }])("gives transformers' greedy tokens under %j", async (topology) =>
    expect((await jobJson(2, generate(topology))).tokens).toEqual(tokens),
  );

  // It needs root, and MPICH's flags.
  it.runIf(process.getuid() === 0 && !process.env.CI && !process.env.PLANRUN_TEST_MPIEXEC)(
    "and across two network namespaces",
    async () => {
      const hosts = [0, 1].map((index) => `planrun${process.pid}-${index}`);
      const ip = (text) => execFileSync("ip", text.split(" "), { encoding: "utf8" });
      // So that the model is in the cache, which the namespaces cannot fill.
      await planrunJson(generate({}));
      try {
        for (const host of hosts) ip(`netns add ${host}`);
        ip(`link add wire netns ${hosts[0]} type veth peer name wire netns ${hosts[1]}`);
        for (const [index, host] of hosts.entries())
          for (const step of [`addr add 10.77.0.${index + 1}/24 dev wire`, "link set wire up", "link set lo up"])
            ip(`-n ${host} ${step}`);
        // A link that has just been set up is not yet running.
        await setTimeout(2000);
        const env = {
          HF_HUB_OFFLINE: "1",
          MPIR_CVAR_NOLOCAL: "1",
          MPIR_CVAR_CH4_NETMOD: "ofi",
          FI_PROVIDER: "tcp",
          FI_TCP_IFACE: "wire",
        };
        const result = await jobJson(2, generate({ tensor: 2 }), {
          env,
          prefixOf: (rank) => ["ip", "netns", "exec", hosts[rank]],
        });
        expect(result.tokens).toEqual(tokens);
        const [{ stats64 }] = JSON.parse(ip(`-n ${hosts[1]} -s -j link show wire`));
        expect(stats64.tx.bytes).toBeGreaterThan(31 * 60 * 576 * 4);
      } finally {
        for (const host of hosts) ip(`netns delete ${host}`);
      }
    },
  );
});

describe("refuses, once and before any work,", () => {
  const model = modelPath("llama-tied");
  const plan = planFile({ model, topology: { tensor: 2 } });
  const other = editedModel("llama-tied", { "model-00001-of-00002.safetensors": flipBit(8 * 20_000) });
  const on = (...args) => [CLI, "generate", ...args, ...ASK];
  it.each([
    ["another world size", times(3, on(plan)), /world size is 2, and the launcher's is 3/g],
    ["a plan for one rank", times(2, on(planFile({ model }))), /world size is 1/g],
    [
      "a split that the model does not allow",
      times(3, on(planFile({ model, topology: { expert: 3 } }))),
      /no routed experts/g,
    ],
    [
      "two plans",
      [on(plan), on(planFile({ model, topology: { pipeline: 2 } }))],
      /ranks 0 and 1 differ in their plan/g,
    ],
    ["two sets of weights", [on(plan), on(plan, "--model", other)], /differ in their model's files/g],
    ["a model that one rank lacks", [on(plan), on(plan, "--model", "./nowhere")], /rank 1: .*nowhere/g],
  ])("%s", async (_, ranks, message) => {
    const { status, stdout, stderr } = await job(ranks);
    expect([status, stdout, stderr.match(message)?.length], stderr).toEqual([1, "", 1]);
  });
});

describe("the job ends, with a status that is not 0, when a rank", () => {
  const plan = planFile({ model: checkpoint({ ...DENSE, context: 4096 }), topology: { pipeline: 2 } });
  const env = { PLANRUN_RANK_TIMEOUT: "4" };
  const endless = [CLI, "generate", plan, "--tokens", "1", "--ignore-eos"];

  it.each([
    ["is killed", 1, "SIGKILL"],
    ["stalls", 1, "SIGSTOP", /rank 1 has been silent for 4 seconds/],
    ["stalls, and is the first", 0, "SIGSTOP", /rank 0 has been silent/],
    ["exits with status 0", 1, "SIGUSR2", /rank 1 ended while it was needed/],
  ])("%s", async (_, victim, signal, message = /^/) => {
    const file = join(scratchFolder(), "pid");
    const hook = scratchFile(
      "hook.cjs",
      `require("fs").writeFileSync(${JSON.stringify(file)}, String(process.pid)); process.on("SIGUSR2", () => process.exit(0));`,
    );
    const ranks = times(2, endless).with(victim, ["--require", hook, ...endless]);
    const { status, seconds, stderr } = await job(ranks, {
      env,
      onOutput: () => process.kill(Number(readFileSync(file, "utf8")), signal),
    });
    expect([status !== 0, seconds < 20, stderr]).toEqual([true, true, expect.stringMatching(message)]);
  });

  it("never joins", async () => {
    const { status, seconds } = await job([endless, ["-e", "setTimeout(() => {}, 60000)"]], { env });
    expect([status !== 0, seconds < 20]).toEqual([true, true]);
  });
});

it("runs where the C heap cannot grow, as when V8 has put its code right behind it", async () => {
  const hook = scratchFile(
    "hook.cjs",
    `const libc = require(${JSON.stringify(resolve("node_modules/koffi"))}).load("libc.so.6");
    const PRIVATE_ANONYMOUS_NOREPLACE = 0x100022;
    const end = libc.func("intptr_t sbrk(intptr_t)")(0);
    libc.func("intptr_t mmap(intptr_t, size_t, int, int, int, long)")(end, 1, 0, PRIVATE_ANONYMOUS_NOREPLACE, -1, 0);`,
  );
  const args = ["generate", planFile({ model: familyPath("llama"), topology: { tensor: 2 } }), ...ASK];
  const { tokens } = await jobJson(2, args, { env: { NODE_OPTIONS: `--require ${JSON.stringify(hook)}` } });
  expect(tokens).toEqual((await planrunJson(args)).tokens);
});

describe("a program of the library's", () => {
  const script = (body) =>
    scratchFile("main.mjs", `import * as planrun from ${JSON.stringify(resolve("dist/bin/library.js"))};\n${body}`);

  it("generates on rank 0 alone", async () => {
    const plan = planFile({ model: familyPath("llama"), topology: { data: 2 } });
    const main = script(`const model = await planrun.loadModel(process.argv[2]);
      const replies = [1, 2].map((token) => model.generate([token], { maxTokens: 3, ignoreEos: true }).result);
      console.log((await Promise.all(replies)).map(({ tokens }) => tokens).join(" "));
      await model.dispose();`);
    const expected = execFileSync(process.execPath, [main, plan], { encoding: "utf8" });
    expect(await job(times(2, [main, plan]))).toMatchObject({ status: 0, stdout: expected });
  });

  it("trains on every rank, to the losses of one process, and is refused if their params differ", async () => {
    const plan = planFile({ topology: { data: 2 } });
    const main = script(`const graph = new planrun.Graph();
      const y = graph.matmul(graph.input("x", ["batch", 2]), graph.param("w", [2, 1]));
      graph.output("loss", graph.mean(graph.mul(y, y), { axis: "all" }));
      const params = { w: Float32Array.of(1, Number(process.argv[3])) };
      const session = await planrun.loadGraph(process.argv[2], { model: graph, params, training: { optimizer: { kind: "sgd", learningRate: 0.01 } } });
      const losses = [];
      while (losses.length < 3) losses.push((await session.trainStep({ x: { shape: [3, 2], data: Float32Array.of(1, 2, 3, 4, 5, 6) } })).loss);
      await session.save(process.argv[4]);
      console.log(losses.join());
      await session.dispose();`);
    const saved = [0, 1, 2].map(() => join(scratchFolder(), "w.safetensors"));
    const expected = execFileSync(process.execPath, [main, plan, "2", saved[2]], { encoding: "utf8" });
    const { status, stdout } = await job([0, 1].map((rank) => [main, plan, "2", saved[rank]]));
    expect([status, stdout.replaceAll("\r", ""), saved.map((path) => existsSync(path))]).toEqual([
      0,
      expected.repeat(2),
      [true, false, true],
    ]);
    const refused = await job(["2", "3"].map((value) => [main, plan, value, saved[0]]));
    expect([refused.status, refused.stderr]).toEqual([1, expect.stringMatching(/differ in their params/)]);
  });
});
