import { cpSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { ExecutionPlan, loadModel } from "../../src/node/index.js";
import fixture from "../fixtures/expected.json";
import { afterThisFile } from "./cleanup.js";
import { profileOf, REFERENCE, WEBGPU } from "./devices.js";

export const EXPECTED = fixture.models;
export const modelPath = (name) => resolve("tests/fixtures/models", name);

export function scratchFolder() {
  const folder = mkdtempSync(join(tmpdir(), "planrun-test-"));
  afterThisFile(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

export function scratchFile(name, content) {
  const path = join(scratchFolder(), name);
  writeFileSync(path, content);
  return path;
}

/** A copy of a fixture with some files changed: to a text, by a function of their bytes, or with `null`, removed. */
export function editedModel(name, edits) {
  const folder = scratchFolder();
  cpSync(modelPath(name), folder, { recursive: true });
  for (const [file, edit] of Object.entries(edits)) {
    const path = join(folder, file);
    if (edit === null) rmSync(path);
    else writeFileSync(path, typeof edit === "function" ? edit(readFileSync(path)) : edit);
  }
  return folder;
}

/** An edit that sets keys of a JSON file, or with `undefined`, removes them. */
export const withKeys = (keys) => (bytes) => JSON.stringify({ ...JSON.parse(bytes), ...keys });

/** An edit of a safetensors file: `change` gets the header, and the data, which it may write to. */
export const withHeader = (change) => (bytes) => {
  const end = 8 + Number(bytes.readBigUInt64LE(0));
  const header = JSON.parse(bytes.subarray(8, end));
  const text = Buffer.from(JSON.stringify(change(header, bytes.subarray(end)) ?? header));
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text, bytes.subarray(end)]);
};

export const planText = (keys = {}) => JSON.stringify({ schema_version: 4, device: REFERENCE, ...keys });
export const planOf = (keys) => ExecutionPlan.parse(planText(keys));
export const planFile = (keys) => scratchFile("plan.json", planText(keys));

/** The keys of a plan that runs on the WebGPU adapter with these geometries. */
export function withGeometries(geometries) {
  const profile = { profile_version: 1, host_memory_bytes: "1 GiB", devices: [profileOf(WEBGPU, { geometries })] };
  return { device: WEBGPU, device_profile: scratchFile("machine.json", JSON.stringify(profile)) };
}

export async function withModel(model, keys, use) {
  const session = await loadModel(planOf(keys), { model });
  try {
    return await use(session);
  } finally {
    await session.dispose();
  }
}

export const GREEDY = { temperature: 0, ignoreEos: true };

export const logitsOf = (model, keys, prompt) =>
  withModel(
    model,
    keys,
    async (session) => (await session.generate(prompt, { ...GREEDY, maxTokens: 1, logits: true }).result).logits,
  );

/** A folder of files, given by their relative paths. */
export function scratchTree(files) {
  const folder = scratchFolder();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), content);
  }
  return folder;
}

/** An edit that flips one bit, counted round the file. */
export const flipBit = (bit) => (bytes) =>
  bytes.with((bit >> 3) % bytes.length, bytes[(bit >> 3) % bytes.length] ^ (1 << (bit & 7)));

/** An edit that adds a tensor to a safetensors file: a copy of the tensor `like`. */
export const withTensor = (name, like) => (bytes) => {
  let copy;
  const edited = withHeader((header, data) => {
    copy = data.subarray(...header[like].data_offsets);
    return { ...header, [name]: { ...header[like], data_offsets: [data.length, data.length + copy.length] } };
  })(bytes);
  return Buffer.concat([edited, copy]);
};
