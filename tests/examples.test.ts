import { execFile } from "node:child_process";
import { readdirSync, statSync } from "node:fs";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { ExecutionPlan } from "../src/node/index.js";
import fixture from "./fixtures/plan-writer.json";
import { CPU } from "./support/devices.js";
import { logitsOf, scratchFolder, withModel } from "./support/models.js";
import { relativeError } from "./support/numbers.js";

const MODEL = "examples/plan-writer";
const node = (args, env) => promisify(execFile)(process.execPath, args, { env: { ...process.env, ...env } });

it("the custom graph finds 2 + sqrt(2)", async () =>
  expect((await node(["examples/power-iteration.mjs"])).stdout).toMatch(/^eigenvalue 3.4142, after \d steps/));

it("the training script lowers its loss, and saves a model that loads", async () => {
  const folder = scratchFolder();
  const { stdout } = await node(["examples/train-plan-writer.mjs", folder, "6"]);
  const [first, last] = [...stdout.matchAll(/loss ([\d.]+)/g)].map(([, loss]) => Number(loss));
  expect(last).toBeLessThan(first - 0.1);
  expect(await logitsOf(folder, { device: CPU }, "schema_version: 4\n")).toHaveLength(512);
});

it("the bundled model is within 2 MB, and gives the tokens and logits that transformers does", async () => {
  expect(readdirSync(MODEL).reduce((sum, name) => sum + statSync(`${MODEL}/${name}`).size, 0)).toBeLessThan(2e6);
  await withModel(MODEL, { device: CPU, limits: { kv_dtype: "f32" } }, async (session) => {
    const { prompt_tokens, logits } = await session.generate(fixture.text, { maxTokens: 1, logits: true }).result;
    expect(prompt_tokens).toEqual(fixture.tokens);
    expect(relativeError(logits, fixture.logits)).toBeLessThan(1e-4);
  });
});

it("at least 80% of the plans that it samples validate, and they differ", () =>
  withModel(MODEL, { device: CPU }, async (session) => {
    const valid = [];
    for (let seed = 0; seed < 200; seed++) {
      const { text } = await session.generate("schema_version: 4\n", { seed }).result;
      try {
        valid.push(ExecutionPlan.parse(`schema_version: 4\n${text}`).digest());
      } catch (error) {
        expect(error.code).toBe("plan_invalid");
      }
    }
    expect(valid.length).toBeGreaterThanOrEqual(160);
    expect(new Set(valid).size).toBeGreaterThan(140);
  }));

it("npm start says why the hub is out of reach, and runs the stand-in", async () => {
  const { stdout, stderr } = await node(["scripts/start.mjs"], {
    HF_HUB_OFFLINE: "1",
    HF_HOME: scratchFolder(),
    HF_HUB_CACHE: "",
  });
  expect(stderr).toMatch(/cannot be downloaded: .*HF_HUB_OFFLINE.*\n.*tiny stand-in/);
  expect(stdout).toMatch(/^schema_version: 4\ndevice:\n/);
});
