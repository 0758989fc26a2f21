import { cpSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { trimFolder } from "../src/host/cache-folder.js";
import { parseJsonFile } from "../src/host/text.js";
import { nodeHost } from "../src/node/host.js";
import { planrun } from "./support/cli.js";
import { CPU } from "./support/devices.js";
import { familyPath } from "./support/families.js";
import { modelPath, planText, scratchFolder, scratchTree } from "./support/models.js";

// No command destroys an input, or a user's edits.

function project(keys = {}, model = modelPath("gpt2")) {
  const cwd = scratchTree({
    "base.json": planText({ device: CPU, model: "./m", ...keys }),
    "plan.yaml": "extends: base.json\n",
  });
  cpSync(model, join(cwd, "m"), { recursive: true });
  symlinkSync("base.json", join(cwd, "link.json"));
  return { cwd, read: (name) => readFileSync(join(cwd, name)) };
}

const GENERATE = ["generate", "plan.yaml", "--tokens", "1", "--max-tokens", "1"];

it.each([
  [[...GENERATE, "--record", "m/model.safetensors"]],
  [[...GENERATE, "--record", "link.json"]],
  [["explain", "plan.yaml", "--html", "./plan.yaml"]],
  [["explain", "plan.yaml", "--html", "m/config.json"]],
  [["tune", "plan.yaml", "--save-profile", "base.json"]],
  [["devices", "--save-profile", "base.json"]],
])("refuses %j", async (args) => {
  const place = project();
  const before = place.read(args.at(-1));
  expect(await planrun(args, place)).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/would replace|not a valid profile/),
  });
  expect(place.read(args.at(-1))).toEqual(before);
});

it("refuses two outputs of one name", async () => {
  const cwd = scratchTree({
    "plan.json": planText({ model: join(process.cwd(), "tests/fixtures/onnx/symbolic.onnx") }),
  });
  const { stderr } = await planrun(["run", "plan.json", "--outputs", "out", "--record", "./out"], { cwd });
  expect(stderr).toContain("--record would replace ./out, which --outputs writes");
});

it("writes a record that only its owner can read, over an older one too", async () => {
  const place = project();
  writeFileSync(join(place.cwd, "old.json"), "{}", { mode: 0o644 });
  for (const name of ["new.json", "old.json"]) {
    await planrun([...GENERATE, "--record", name], place);
    expect([statSync(join(place.cwd, name)).mode & 0o777, JSON.parse(place.read(name)).record_version]).toEqual([
      0o600, 1,
    ]);
  }
});

it("keeps a profile's comments, geometries, memory and other devices", async () => {
  const place = project();
  const device = (name, rest) =>
    `{ "backend": "${name}", "device": "cpu:0", "capabilities": {}, "features": [], "limits": { "old": 1 }${rest} }`;
  const lines = [
    "// Our box.",
    '{ "profile_version": 1, "host_memory_bytes": "3 GiB", "devices": [',
    `${device("mine", "")}, // Kept.`,
    device("cpu", ', "reserved_bytes": "1 GiB"'),
    "] }",
  ];
  writeFileSync(join(place.cwd, "p.json"), `\uFEFF${lines.join("\r\n")}`);
  await planrun(["tune", "plan.yaml", "--save-profile", "p.json", "--runs", "1", "--prompt-tokens", "8"], place);
  const { geometries } = parseJsonFile(place.read("p.json")).devices[1];
  await planrun(["devices", "--save-profile", "p.json"], place);
  const { host_memory_bytes, devices } = parseJsonFile(place.read("p.json"));
  expect(`${place.read("p.json")}`).toMatch(/^\/\/ Our box.\r\n.*\/\/ Kept/s);
  expect([host_memory_bytes, devices[0].backend, devices[1].limits.old, Object.keys(geometries)]).toEqual([
    "3 GiB",
    "mine",
    undefined,
    expect.arrayContaining(["decode"]),
  ]);
  expect(devices[1]).toMatchObject({ geometries, reserved_bytes: "1 GiB", features: expect.arrayContaining(["simd"]) });
});

it("a cache keeps the file that another process is writing, and the copy that it finished first", async () => {
  const folder = scratchFolder();
  const path = join(folder, `${"0".repeat(64)}.weights`);
  const write = (value, meanwhile) =>
    nodeHost.cache.create(path, 1, async (file) => {
      await file.write(0, Uint8Array.of(value));
      await meanwhile?.();
    });
  await write(1, async () => {
    trimFolder(nodeHost, folder, "weights", 0);
    await write(2);
  });
  expect([readdirSync(folder).length, ...readFileSync(path)]).toEqual([1, 2]);
});

it("pins a prediction_source, and refuses one that has changed", async () => {
  const place = project(
    { drafting: { mode: "embedded", max_draft_tokens: 2 }, prediction_source: "./heads.safetensors" },
    familyPath("qwen3_5_text"),
  );
  const heads = readFileSync("tests/fixtures/predictor.safetensors");
  writeFileSync(join(place.cwd, "heads.safetensors"), heads);
  await planrun(["pull", "plan.yaml"], place);
  expect(await planrun([...GENERATE, "--locked"], place)).toMatchObject({ status: 0 });
  writeFileSync(join(place.cwd, "heads.safetensors"), heads.fill(0, heads.length - 4));
  expect((await planrun([...GENERATE, "--locked"], place)).stderr).toContain("lock_mismatch");
});

it("takes a canonical plan with CRLF for canonical", async () => {
  const cwd = scratchTree({ "plan.yaml": readFileSync("plans/default.yaml", "utf8").replaceAll("\n", "\r\n") });
  expect(await planrun(["fmt", "--check", "plan.yaml"], { cwd })).toMatchObject({ status: 0 });
});
