import {
  cpSync,
  existsSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import Ajv from "ajv";
import fc from "fast-check";
import { afterEach, beforeEach, expect, it, vi } from "vitest";
import { digestFile } from "../src/node/file-digest.js";
import { loadModel } from "../src/node/index.js";
import { planrun, planrunJson } from "./support/cli.js";
import { CPU } from "./support/devices.js";
import { runs } from "./support/effort.js";
import { COMMIT, hubEnvironment, mockHub } from "./support/hub.js";
import {
  EXPECTED,
  editedModel,
  flipBit,
  modelPath,
  planText,
  scratchFile,
  scratchFolder,
  scratchTree,
} from "./support/models.js";

const { prompt, greedy } = EXPECTED["llama-tied"];
const GENERATE = ["generate", "plans/plan.yaml", "--locked", "--tokens", prompt.join(), "--max-tokens", "3"];
let hub;
let at;
const fresh = (cwd = at.cwd) => ({
  cwd,
  env: hubEnvironment(hub, scratchFolder()),
});
const lockOf = () => readFileSync(join(at.cwd, "planrun.lock"), "utf8");

beforeEach(async () => {
  hub = await mockHub(modelPath("llama-tied"));
  at = fresh(scratchTree({ "plans/plan.yaml": planText({ model: "acme/tiny@v1", device: CPU }) }));
});
afterEach(() => hub.close());

it("pull writes the same lock each time, with every file and the drafter, and keeps other plans' entries", async () => {
  const drafting = { mode: "external", model: modelPath("gpt2"), max_draft_tokens: 2 };
  writeFileSync(join(at.cwd, "plans/draft.yaml"), planText({ model: "acme/tiny", drafting }));
  await planrun(["pull", "plans"], at);
  const first = lockOf();
  await planrun(["pull", "plans/plan.yaml"], fresh());
  expect(lockOf()).toBe(first);
  const { models } = JSON.parse(first);
  expect(new Ajv().validate(JSON.parse(readFileSync("schemas/lock.schema.json")), JSON.parse(first))).toBe(true);
  expect(models.map(({ commit }) => commit)).toEqual([undefined, COMMIT, COMMIT]);
  expect(Object.keys(models[1].files)).toEqual(readdirSync(modelPath("llama-tied")).sort());
});

it("after pull --to, a moved project validates and generates with no network and no cache", async () => {
  await planrun(["pull", "plans/plan.yaml", "--to", "models"], at);
  await hub.close();
  const moved = join(scratchFolder(), "moved");
  renameSync(at.cwd, moved);
  expect((await planrunJson([...GENERATE, "--record", "run.json"], fresh(moved))).tokens).toEqual(greedy.slice(0, 3));
  expect(JSON.parse(readFileSync(join(moved, "run.json"))).model).toMatchObject({
    source: "acme/tiny",
    revision: COMMIT,
  });
  expect((await planrun(["replay", "run.json"], fresh(moved))).status).toBe(0);

  rmSync(join(moved, "models"), { recursive: true });
  expect((await planrun(["validate", "plans", "--locked"], fresh(moved))).stdout).toContain(
    "valid (stages run: structure, model)",
  );
  expect((await planrunJson(["explain", "plans/plan.yaml", "--locked"], fresh(moved))).download_bytes).toBeGreaterThan(
    100_000,
  );
  expect(await planrun(GENERATE, fresh(moved))).toMatchObject({
    status: 1,
    stderr: expect.stringContaining("cannot be reached"),
  });
});

it("a locked load fetches the pinned commit, and from a full cache asks nothing", async () => {
  await planrun(["pull", "plans/plan.yaml"], at);
  hub.log.length = 0;
  await planrunJson(GENERATE, at);
  expect(hub.log).toEqual([]);
  await planrunJson(GENERATE, fresh());
  expect(hub.log.filter(({ origin, url }) => origin === "hub" && !url.includes(COMMIT))).toEqual([]);
});

it("one flipped bit in any file is caught and named, under --model too, and so is a file added or removed", async () => {
  await planrun(["pull", "plans/plan.yaml"], at);
  const refusal = (model) =>
    loadModel(join(at.cwd, "plans/plan.yaml"), { model, locked: true }).then(
      (session) => session.dispose(),
      (error) => `${error.code} ${error.message}`,
    );
  expect(await refusal(editedModel("llama-tied", {}))).toBeUndefined();
  await fc.assert(
    fc.asyncProperty(fc.constantFrom(...readdirSync(modelPath("llama-tied"))), fc.nat(), async (name, bit) => {
      expect(await refusal(editedModel("llama-tied", { [name]: flipBit(bit) }))).toMatch(
        new RegExp(`^lock_mismatch .*: ${name} has changed`),
      );
    }),
    { seed: 7, numRuns: runs(8, 60) },
  );
  expect(
    await refusal(editedModel("llama-tied", { "generation_config.json": "{}", "chat_template.jinja": null })),
  ).toMatch(/jinja is missing; generation_config.json has been added/);
});

it.each([
  ["has been edited", (text) => text.replace(/"size": \d/, '"size": 9'), 0],
  ["is cut short", (text) => text.slice(0, 500), 0],
  ["from a later planrun", (text) => text.replace('"lock_version": 1', '"lock_version": 2'), 1],
])("a lock that %s is refused, and pull mends it unless it is a later one's", async (says, edit, pullStatus) => {
  expect((await planrun(GENERATE, at)).stderr).toContain("there is no planrun.lock");
  await planrun(["pull", "plans/plan.yaml"], at);
  const [whole, edited] = [lockOf(), edit(lockOf())];
  writeFileSync(join(at.cwd, "planrun.lock"), edited);
  expect(await planrun(GENERATE, at)).toMatchObject({ status: 1, stderr: expect.stringContaining(says) });
  expect([(await planrun(["pull", "plans/plan.yaml"], at)).status, lockOf()]).toEqual([
    pullStatus,
    pullStatus ? edited : whole,
  ]);
});

it("refuses a model that the lock does not have, and pins one on disk by its relative path", async () => {
  await planrun(["pull", "plans/plan.yaml"], at);
  cpSync(modelPath("llama-tied"), join(at.cwd, "local"), { recursive: true });
  writeFileSync(join(at.cwd, "plans/plan.yaml"), planText({ model: "../local" }));
  expect((await planrun(GENERATE, at)).stderr).toContain("has no entry");
  await planrun(["pull", "plans/plan.yaml", "--to", "models"], at);
  expect([
    (await planrun(GENERATE, at)).status,
    JSON.parse(lockOf()).models[0].source,
    existsSync(join(at.cwd, "models")),
  ]).toEqual([0, "./local", false]);
});

it("keeps a file's digest until the file is written to, even with its time set back, and never uses it when fresh", async () => {
  const cache = scratchFolder();
  vi.stubEnv("PLANRUN_CACHE", cache);
  const path = scratchFile("weights", Buffer.alloc(2 ** 20));
  await sleep(statSync(path).ctimeMs % 1000 === 0 ? 2100 : 50);
  const { sha256 } = await digestFile(path, false);
  const note = join(cache, "digests", readdirSync(join(cache, "digests"))[0]);
  writeFileSync(note, readFileSync(note, "utf8").replace(sha256, "a".repeat(64)));
  expect([(await digestFile(path, false)).sha256, (await digestFile(path, true)).sha256]).toEqual([
    "a".repeat(64),
    sha256,
  ]);
  const { atime, mtime } = statSync(path);
  writeFileSync(path, Buffer.alloc(2 ** 20, 1));
  utimesSync(path, atime, mtime);
  expect((await digestFile(path, false)).sha256).not.toBe(sha256);
});
