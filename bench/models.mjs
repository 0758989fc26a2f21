// The benchmark's models: random Llamas with the shapes and tensor types of real ones, written on first use.
import { existsSync } from "node:fs";
import { open, truncate, writeFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { floatToHalf } from "../dist/graph/half.js";
import { replaceAtomically } from "../dist/node/files.js";
import { ggufPieces } from "./gguf-writer.mjs";

/** SmolLM2-135M's, Llama 3.2 1B's, and Llama 3.1 8B's. */
const SMALL = { layers: 30, hidden: 576, mlp: 1536, heads: 9, kvHeads: 3, vocabulary: 49152, tied: true };
const MEDIUM = { layers: 16, hidden: 2048, mlp: 8192, heads: 32, kvHeads: 8, vocabulary: 128256, tied: true };
const LARGE = { layers: 32, hidden: 4096, mlp: 14336, heads: 32, kvHeads: 8, vocabulary: 128256, tied: false };

/** llama-quantize gives six bits to the head, and to two of the matrices of half the layers. */
function mediumMix(use, layer, { layers, tied }) {
  const eighth = layers / 8;
  const isFavoured = layer < eighth || layer >= 7 * eighth || (layer - eighth) % 3 === 2;
  const isHead = use === (tied ? "token_embd" : "output");
  return isHead || (isFavoured && ["attn_v", "ffn_down"].includes(use)) ? "Q6_K" : "Q4_K";
}

const MODELS = {
  "135M-Q4_0": [SMALL, () => "Q4_0"],
  "135M-Q8_0": [SMALL, () => "Q8_0"],
  "1B-Q4_K_M": [MEDIUM, mediumMix],
  "8B-Q4_K_M": [LARGE, mediumMix],
};

/** A token is the character of this number plus its id, for an engine that takes and gives only text. */
export const FIRST_CHARACTER = 0x20000;

let state;
function random() {
  state ^= state << 13;
  state ^= state >>> 17;
  state ^= state << 5;
  return state >>> 0;
}

/** The values and bytes of a block, and what to write over its random bytes so that its weights spread by about `size`. */
const BLOCKS = {
  Q4_0: [32, 18, (bytes, at, size) => bytes.writeUInt16LE(floatToHalf(size / 4.6), at)],
  Q8_0: [
    32,
    34,
    (bytes, at, size) => {
      // No quantizer writes -128, and llama.cpp's kernels rely on that.
      for (let code = at + 2; code < at + 34; code++) if (bytes[code] === 128) bytes[code] = 0;
      bytes.writeUInt16LE(floatToHalf(size / 74), at);
    },
  ],
  Q4_K: [
    256,
    144,
    (bytes, at, size) => {
      bytes.writeUInt16LE(floatToHalf(size / 400), at);
      bytes.writeUInt16LE(floatToHalf((7.5 * size) / 400), at + 2);
    },
  ],
  Q6_K: [256, 210, (bytes, at, size) => bytes.writeUInt16LE(floatToHalf(size / 1370), at + 208)],
};

function randomBlocks(type, count, columns) {
  const [, blockBytes, scale] = BLOCKS[type];
  const words = new Uint32Array(Math.ceil((count * blockBytes) / 4));
  for (let at = 0; at < words.length; at++) words[at] = random();
  const bytes = Buffer.from(words.buffer);
  for (let block = 0; block < count; block++)
    scale(bytes, block * blockBytes, (random() & 64 ? 1 : -1) / Math.sqrt(columns));
  return bytes;
}

/** The matrices of one use and type are windows on one run of random blocks, so that 8B weights take seconds to write. */
function matrix(runs, name, type, rows, columns) {
  const [values, blockBytes] = BLOCKS[type];
  const count = (rows * columns) / values;
  const key = `${name.split(".").at(-1)} ${type}`;
  const spare = 4096;
  if (!runs.has(key)) runs.set(key, randomBlocks(type, count + spare, columns));
  const start = random() % spare;
  const bytes = runs.get(key).subarray(start * blockBytes, (start + count) * blockBytes);
  return { name: `${name}.weight`, shape: [rows, columns], type, bytes };
}

function norm(name, length) {
  const values = Float32Array.from({ length }, () => (48 + (random() % 32)) / 64);
  return { name: `${name}.weight`, shape: [length], type: "F32", bytes: Buffer.from(values.buffer) };
}

function tensorsOf(model, typeOf, matrixOf) {
  const { layers, hidden, mlp, heads, kvHeads, vocabulary, tied } = model;
  const keys = (kvHeads * hidden) / heads;
  const shapes = {
    attn_q: [hidden, hidden],
    attn_k: [keys, hidden],
    attn_v: [keys, hidden],
    attn_output: [hidden, hidden],
    ffn_gate: [mlp, hidden],
    ffn_up: [mlp, hidden],
    ffn_down: [hidden, mlp],
  };
  const inLayer = (_, layer) => [
    ...["attn_norm", "ffn_norm"].map((use) => norm(`blk.${layer}.${use}`, hidden)),
    ...Object.entries(shapes).map(([use, shape]) =>
      matrixOf(`blk.${layer}.${use}`, typeOf(use, layer, model), ...shape),
    ),
  ];
  return [
    ...["token_embd", ...(tied ? [] : ["output"])].map((use) =>
      matrixOf(use, typeOf(use, 0, model), vocabulary, hidden),
    ),
    ...Array.from({ length: layers }, inLayer).flat(),
    norm("output_norm", hidden),
  ];
}

function metadataOf({ layers, hidden, mlp, heads, kvHeads, vocabulary }) {
  const bytes = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
  const specials = ["<unk>", "<s>", "</s>", ...bytes];
  return {
    "general.architecture": "llama",
    "llama.block_count": layers,
    "llama.embedding_length": hidden,
    "llama.feed_forward_length": mlp,
    "llama.attention.head_count": heads,
    "llama.attention.head_count_kv": kvHeads,
    "llama.context_length": 8192,
    "llama.attention.layer_norm_rms_epsilon": { f32: 1e-5 },
    "llama.rope.freq_base": { f32: 100000 },
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.add_bos_token": false,
    "tokenizer.ggml.add_space_prefix": false,
    "tokenizer.ggml.tokens": Array.from(
      { length: vocabulary },
      (_, id) => specials[id] ?? String.fromCodePoint(FIRST_CHARACTER + id),
    ),
  };
}

/** The path of a model's GGUF file. */
export async function benchModel(name) {
  const path = fileURLToPath(new URL(`models/${name}.gguf`, import.meta.url));
  const [shape, typeOf] = MODELS[name];
  state = 20240229;
  if (existsSync(path)) return path;
  await replaceAtomically(path, async (temporary) => {
    const file = await open(temporary, "w");
    for (const piece of ggufPieces(metadataOf(shape), tensorsOf(shape, typeOf, matrix.bind(undefined, new Map()))))
      await file.writev([piece]);
    await file.close();
  });
  return path;
}

/** Writes a model's real header, and a hole where its weights would be. That is enough to plan it. */
export async function writeHollowModel(name, path) {
  const [shape, typeOf] = MODELS[name];
  const hollow = (use, type, rows, columns) => {
    const [values, blockBytes] = BLOCKS[type];
    return {
      name: `${use}.weight`,
      shape: [rows, columns],
      type,
      bytes: { length: (rows * columns * blockBytes) / values },
    };
  };
  const pieces = ggufPieces(metadataOf(shape), tensorsOf(shape, typeOf, hollow));
  await writeFile(path, pieces[0]);
  await truncate(
    path,
    pieces.reduce((bytes, { length }) => bytes + length, 0),
  );
}
