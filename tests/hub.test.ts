import { existsSync, readdirSync, readFileSync, readlinkSync, rmSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, expect, it, vi } from "vitest";
import { choosePlan, loadModel, validatePlan } from "../src/node/index.js";
import { COMMIT, mockHub } from "./support/hub.js";
import { EXPECTED, editedModel, GREEDY, planOf, scratchFolder } from "./support/models.js";

// Padded, so that reading the header is not reading the whole file.
const folder = editedModel("gpt2", {
  "model.safetensors": (bytes) => Buffer.concat([bytes, Buffer.alloc(400_000, 7)]),
});
const { prompt, greedy } = EXPECTED.gpt2;
let hub;
let cache;

beforeEach(async () => {
  hub = await mockHub(folder);
  const home = scratchFolder();
  cache = join(home, "hub/models--acme--tiny");
  const env = {
    HF_ENDPOINT: hub.url,
    HF_HOME: home,
    HF_HUB_CACHE: "",
    HUGGINGFACE_HUB_CACHE: "",
    HF_TOKEN: "",
    HUGGING_FACE_HUB_TOKEN: "",
    HF_HUB_OFFLINE: "",
  };
  for (const [name, value] of Object.entries(env)) vi.stubEnv(name, value);
});
afterEach(() => hub.close());

async function expectToRun(model = "acme/tiny", options = {}) {
  const session = await loadModel(planOf({ model }), options);
  expect((await session.generate(prompt, { ...GREEDY, maxTokens: 3 }).result).tokens).toEqual(greedy.slice(0, 3));
  await session.dispose();
}
const expectRefusal = (code, says, model = "acme/tiny") =>
  expect(loadModel(planOf({ model }))).rejects.toMatchObject({ code, message: expect.stringContaining(says) });
const weightRanges = () => hub.log.filter(({ origin }) => origin === "storage").map(({ range }) => range);

it("downloads a revision into the standard cache, with progress, and only once", async () => {
  const progress = [];
  await expectToRun("acme/tiny@v1", { onProgress: (event) => progress.push(event) });
  const weights = join(cache, "snapshots", COMMIT, "model.safetensors");
  expect(readFileSync(join(cache, "refs/v1"), "utf8")).toBe(COMMIT);
  expect(readlinkSync(weights)).toMatch(/^\.\.\/\.\.\/blobs\/[0-9a-f]{64}$/);
  expect(progress.findLast(({ stage }) => stage === "download")).toMatchObject({
    file: "model.safetensors",
    loaded: readFileSync(weights).length,
  });
  hub.log.length = 0;
  await expectToRun({ source: "acme/tiny", revision: "v1" });
  expect(hub.log.map(({ method }) => method)).toEqual(["HEAD"]);
});

it("validates against a model's headers without downloading its weights", async () => {
  expect((await validatePlan(planOf({ model: "acme/tiny" }), { model: true })).stages).toContain("model");
  expect(weightRanges()).toEqual(["bytes=0-131071"]);
});

it("runs from the cache when the hub is off or unreachable, and says why when it cannot", async () => {
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  await expectRefusal("hub_unreachable", "HF_HUB_OFFLINE is set");
  expect(hub.log).toEqual([]);
  vi.stubEnv("HF_HUB_OFFLINE", "");
  await expectToRun();
  await hub.close();
  const notices = [];
  await expectToRun("acme/tiny", { onNotice: (notice) => notices.push(notice) });
  expect(notices).toEqual([expect.stringContaining("using the cached copy")]);
  await expectRefusal("hub_unreachable", `the hub at ${hub.url} cannot be reached`, "acme/tiny@v1");
});

it.each([false, true])(
  "a cut download is an error, and the next try resumes it (Range ignored: %s)",
  async (ignoreRange) => {
    Object.assign(hub.faults, { cutAt: 300_000, ignoreRange });
    const cut = { code: "download_failed", message: expect.stringContaining("was cut at byte") };
    await expect(loadModel(planOf({ model: "acme/tiny" }))).rejects.toMatchObject(cut);
    expect(existsSync(join(cache, "snapshots", COMMIT, "model.safetensors"))).toBe(false);
    hub.faults.cutAt = undefined;
    await expectToRun();
    expect(weightRanges().at(-1)).toBe("bytes=300000-");
    expect(readdirSync(join(cache, "blobs")).filter((name) => name.includes("incomplete"))).toEqual([]);
  },
);

it("keeps no file whose digest is wrong", async () => {
  hub.faults.damage = true;
  await expectRefusal("download_failed", "SHA-256");
  hub.faults.damage = false;
  await expectToRun();
});

it("two loads can share a cache", () => Promise.all([expectToRun(), expectToRun()]));

it("names a gated model, and sends the token to the hub alone", async () => {
  hub.faults.token = "secret";
  await expectRefusal("hub_denied", "is gated");
  vi.stubEnv("HF_TOKEN", "secret");
  await expectToRun();
  expect(new Set(hub.log.filter(({ authorization }) => authorization).map(({ origin }) => origin))).toEqual(
    new Set(["hub"]),
  );
});

it("names a model or revision that does not exist", async () => {
  await expectRefusal("model_not_found", "acme/other was not found", "acme/other");
  await expectRefusal("model_not_found", 'no revision "v2"', "acme/tiny@v2");
  await expectRefusal("model_not_found", "is not a revision", "acme/tiny@a/../../x");
  await expectRefusal("model_not_found", "was not found: there is no", "./acme/tiny");
});

it("choosePlan takes the first plan that fits, and says what it would download, from headers alone", async () => {
  const plans = [
    planOf({ model: "acme/other" }),
    "absent.yaml",
    ...[1000, 2 ** 20].map((device_memory_bytes) => planOf({ model: "acme/tiny", limits: { device_memory_bytes } })),
  ];
  const choice = await choosePlan(plans);
  expect([choice.index, choice.plan, choice.downloadBytes]).toEqual([
    3,
    plans[3],
    readFileSync(join(folder, "model.safetensors")).length,
  ]);
  expect(choice.refused.map(({ diagnostics }) => diagnostics[0].code)).toEqual([
    "model_not_found",
    "file_unreadable",
    "over_budget",
  ]);
  await expect(choosePlan(plans.slice(0, 3))).rejects.toMatchObject({
    code: "plan_invalid",
    diagnostics: { length: 3 },
  });
  await expect(loadModel(plans[2])).rejects.toThrow("over_budget");
  expect(new Set(weightRanges())).toEqual(new Set(["bytes=0-131071"]));
  await expectToRun();
  expect((await choosePlan(plans)).downloadBytes).toBe(0);
});

it("uses a cached copy of a gated model with no token, and takes the token's older name", async () => {
  hub.faults.token = "secret";
  vi.stubEnv("HUGGING_FACE_HUB_TOKEN", "secret");
  await expectToRun();
  vi.stubEnv("HUGGING_FACE_HUB_TOKEN", "");
  rmSync(join(cache, ".no_exist"), { recursive: true });
  for (const model of ["acme/tiny", `acme/tiny@${COMMIT}`]) await expectToRun(model);
});

it("does not remember a proxy's 404", async () => {
  hub.faults.hidden = "model.safetensors";
  await expect(expectToRun()).rejects.toMatchObject({ code: "model_not_found" });
  hub.faults.hidden = undefined;
  await expectToRun();
});

it("goes on with a download for as long as each try brings something", async () => {
  hub.faults.cutEvery = 100_000;
  await expectToRun();
  expect(weightRanges().length).toBeGreaterThan(5);
});
