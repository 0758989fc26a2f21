import { spawn } from "node:child_process";
import { existsSync, lstatSync, readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { request as forward } from "node:http";
import { join } from "node:path";
import { afterEach, beforeEach, expect, it, vi } from "vitest";
import { loadModel, validatePlan } from "../src/node/index.js";
import { CLI, planrun } from "./support/cli.js";
import { listen, mockHub } from "./support/hub.js";
import { EXPECTED, editedModel, GREEDY, planFile, planOf, scratchFolder } from "./support/models.js";

const { prompt, greedy } = EXPECTED.gpt2;
let folder;
let hub;
let home;
let site;

/** A plain web server of the model. `site.answer` may take a request over. */
async function staticSite() {
  const state = { log: [] };
  const server = await listen((request, response) => {
    state.log.push({ url: request.url, ...request.headers });
    if (state.answer?.(request, response)) return;
    const path = join(folder, new URL(request.url, "http://x").pathname.replace("/models/tiny", ""));
    if (!existsSync(path)) return void response.writeHead(404).end();
    const bytes = readFileSync(path);
    const [, from, to] = (!state.ignoreRange && /bytes=(\d+)-(\d*)/.exec(request.headers.range)) || [];
    const end = to ? Number(to) + 1 : bytes.length;
    const range = from ? { "content-range": `bytes ${from}-${end - 1}/${bytes.length}` } : { "content-length": end };
    response
      .writeHead(from ? 206 : 200, { etag: `"${statSync(path).mtimeMs}"`, ...range })
      .end(bytes.subarray(Number(from ?? 0), end));
  });
  return Object.assign(state, server, { model: `${server.url}/models/tiny` });
}

beforeEach(async () => {
  folder = editedModel("gpt2", { "model.safetensors": (bytes) => Buffer.concat([bytes, Buffer.alloc(400_000, 7)]) });
  [hub, site, home] = [await mockHub(folder), await staticSite(), scratchFolder()];
  const env = {
    HF_ENDPOINT: hub.url,
    HF_HOME: home,
    PLANRUN_CACHE: home,
    HF_HUB_CACHE: "",
    HF_TOKEN: "hf_secret",
    HF_HUB_OFFLINE: "",
  };
  for (const [name, value] of Object.entries(env)) vi.stubEnv(name, value);
});
afterEach(() => Promise.all([hub.close(), site.close()]));

async function run(model, options) {
  const session = await loadModel(planOf({ model }), options);
  const result = await session.generate(prompt, { ...GREEDY, maxTokens: 3 }).result;
  await session.dispose();
  return result;
}
const expectToRun = async (...args) => expect((await run(...args)).tokens).toEqual(greedy.slice(0, 3));
const weightRanges = () => site.log.filter(({ url }) => url.includes("model.safetensors")).map(({ range }) => range);

it("reads a URL's headers by range, downloads it once, and notices a change", async () => {
  await validatePlan(planOf({ model: `${site.model}/model.safetensors` }), { model: true });
  expect(weightRanges()).toEqual(["bytes=0-0", "bytes=0-131071"]);
  for (const _ of [1, 2]) await expectToRun(`${site.model}/`);
  expect(weightRanges().filter((range) => range === undefined)).toHaveLength(1);
  writeFileSync(join(folder, "config.json"), '{ "model_type": "mamba" }');
  await expect(run(site.model)).rejects.toThrow("mamba");
});

it("keeps a URL's secrets for its own server, and out of records and errors; the hub's token never goes there", async () => {
  site.ignoreRange = true;
  const url = `${site.model.replace("//", "//me:secret@")}?signature=secret`;
  const { record, tokens } = await run(url);
  expect([tokens, record.model.source, record.plan.model]).toEqual([greedy.slice(0, 3), site.model, site.model]);
  expect(JSON.stringify(record)).not.toContain("secret");
  expect(new Set(site.log.map(({ url, authorization }) => `${url.split("?")[1]} ${authorization}`))).toEqual(
    new Set([`signature=secret Basic ${btoa("me:secret")}`]),
  );
  await site.close();
  await expect(run(url.replace("tiny", "other"))).rejects.toThrow(/^(?!.*secret).*cannot be reached/);
  await expectToRun(url);
});

it.each([
  ["web page", "text/html", "<p>Sign in</p>", () => true],
  ["web page", "application/octet-stream", "<!DOCTYPE html>".padEnd(500), ({ headers }) => !headers.range],
  ["was cut", "application/octet-stream", "{}", ({ headers, url }) => !headers.range && url.includes("config")],
])("an answer that is no file (%s, as %s) is an error, and is not cached", async (says, type, body, when) => {
  site.answer = (request, response) => when(request) && response.writeHead(200, { "content-type": type }).end(body);
  await expect(run(site.model)).rejects.toThrow(says);
  site.answer = undefined;
  await expectToRun(site.model);
});

it("waits as long as a rate limit says, retries a server's error, and gives up in the end", async () => {
  const answers = [
    [429, { ratelimit: '"resolvers";r=0;t=1' }],
    [503, { "retry-after": "0" }],
  ];
  site.answer = (_, response) => answers.length > 0 && response.writeHead(...answers.shift()).end();
  const notices = [];
  await expectToRun(site.model, { onNotice: (notice) => notices.push(notice) });
  expect(notices).toEqual([expect.stringContaining("a rate limit; trying again in 1 s")]);
  site.answer = (_, response) => response.writeHead(429, { "retry-after": "0" }).end();
  await expect(run(`${site.model}2`)).rejects.toThrow("HTTP 429");
});

it("goes through the proxy that the environment names, but for NO_PROXY", async () => {
  const seen = [];
  const proxy = await listen((request, response) => {
    seen.push(request.url);
    request.pipe(
      forward(request.url, { method: request.method, headers: request.headers }, (answer) =>
        answer.pipe(response.writeHead(answer.statusCode, answer.headers)),
      ),
    );
  });
  for (const [name, value] of Object.entries({ http_proxy: proxy.url, no_proxy: site.url.replace("http://", "") }))
    vi.stubEnv(name, value);
  await expectToRun(site.model);
  expect(seen).toEqual([]);
  await expectToRun("acme/tiny");
  expect(seen.filter((url) => url.endsWith("model.safetensors")).length).toBeGreaterThan(2);
  await proxy.close();
});

it("a full disk is named, and the next try works", async () => {
  const handle = await open(CLI);
  await handle.close();
  const write = vi
    .spyOn(Object.getPrototypeOf(handle), "appendFile")
    .mockRejectedValue(Object.assign(new Error("no space"), { code: "ENOSPC", syscall: "write" }));
  await expect(run("acme/tiny")).rejects.toMatchObject({
    code: "download_failed",
    message: expect.stringContaining("the disk is full"),
  });
  write.mockRestore();
  await expectToRun("acme/tiny");
});

it("a download that was killed is resumed, and two processes can pull into one cache", async () => {
  const plan = planFile({ model: site.model });
  const bytes = readFileSync(join(folder, "model.safetensors"));
  site.answer = ({ url, headers }, response) =>
    url.endsWith(".safetensors") &&
    !headers.range &&
    (response.writeHead(200).write(bytes.subarray(0, 200_000)) || true);
  const child = spawn(process.execPath, [CLI, "pull", plan], { cwd: home, stdio: "ignore" });
  const partials = () => readdirSync(home, { recursive: true }).filter((name) => name.includes("incomplete"));
  await vi.waitUntil(
    () => partials().some((name) => statSync(join(home, name), { throwIfNoEntry: false })?.size === 200_000),
    30_000,
  );
  await new Promise((killed) => child.on("exit", killed).kill("SIGKILL"));
  site.answer = undefined;
  const pulls = await Promise.all([1, 2].map(() => planrun(["pull", plan], { cwd: scratchFolder() })));
  expect([pulls.map(({ status }) => status), partials(), weightRanges().includes("bytes=200000-")]).toEqual([
    [0, 0],
    [],
    true,
  ]);
  await expectToRun(site.model);
});

it("with no symbolic links, as on Windows, stores a model once, and still notices a change", async () => {
  const denied = `import fs from "node:fs/promises"; import module from "node:module";
    fs.symlink = () => Promise.reject(new Error("EPERM")); module.syncBuiltinESMExports();`;
  const env = { NODE_OPTIONS: `--import=data:text/javascript,${encodeURIComponent(denied)}` };
  const generate = async (model) =>
    expect(
      await planrun(["generate", planFile({ model }), "--tokens", "1", "--max-tokens", "1"], { env }),
    ).toMatchObject({ status: 0 });
  const copies = () =>
    readdirSync(home, { recursive: true })
      .map((name) => lstatSync(join(home, name)))
      .filter((found) => found.size > 400_000 || found.isSymbolicLink())
      .map(({ ino, mtimeMs }) => `${ino} ${mtimeMs}`);
  await generate("acme/tiny");
  await generate(site.model);
  const first = copies();
  await generate(site.model);
  expect([first.length, copies()]).toEqual([2, first]);
  utimesSync(join(folder, "model.safetensors"), 1, 1);
  await generate(site.model);
  expect(copies().filter((copy) => !first.includes(copy))).toHaveLength(1);
});
