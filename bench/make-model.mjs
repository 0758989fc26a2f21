// Writes a random Llama of SmolLM2-135M's shape twice: as BF16 safetensors for planrun, and as Q4_0 GGUF for llama.cpp.
//
//   node bench/make-model.mjs [FOLDER]
//
// Weights are drawn on Q4_0's grid, with the least and greatest code in every group of 32. Both files then hold the
// same values, and planrun's 4-bit affine transformation with groups of 32 keeps them, so outputs can be compared.
import { mkdirSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { floatToHalf } from "../dist/graph/half.js";
import { ggufFile } from "./gguf-writer.mjs";

const SHAPE = { layers: 30, hidden: 576, mlp: 1536, heads: 9, kvHeads: 3, vocabulary: 49152, context: 8192 };
const HEAD_SIZE = SHAPE.hidden / SHAPE.heads;
const [EPSILON, THETA] = [1e-5, 100000];

let state = 20240229;
function random() {
  state ^= state << 13;
  state ^= state >>> 17;
  state ^= state << 5;
  return state >>> 0;
}

const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);
function toBfloat(value) {
  float[0] = value;
  return floatBits[0] >>> 16;
}

/** A Q4_0 block is an f16 scale and 16 bytes, with value i in the low half of byte i and value i + 16 in the high half. */
function matrix(rows, columns) {
  const bf16 = new Uint16Array(rows * columns);
  const blocks = Buffer.alloc((bf16.length / 32) * 18);
  const codes = new Uint8Array(32);
  for (let block = 0; block < bf16.length / 32; block++) {
    // Few enough bits that every product is exact in BF16. The sign cancels the grid's mean of -0.5.
    const scale = ((8 + (random() % 8)) * (random() & 64 ? 1 : -1)) / 2048;
    for (let i = 0; i < 32; i++) codes[i] = (random() >>> 8) & 15;
    const at = random() % 32;
    [codes[at], codes[(at + 7) % 32]] = [0, 15];
    for (let i = 0; i < 32; i++) bf16[block * 32 + i] = toBfloat(scale * (codes[i] - 8));
    blocks.writeUInt16LE(floatToHalf(scale), block * 18);
    for (let i = 0; i < 16; i++) blocks[block * 18 + 2 + i] = codes[i] | (codes[i + 16] << 4);
  }
  return { shape: [rows, columns], bf16, type: "Q4_0", bytes: blocks };
}

/** llama.cpp rotates neighbouring values, so its Q and K have the two halves of each head interleaved. */
function interleaved(tensor) {
  const rowBytes = tensor.bytes.length / tensor.shape[0];
  const bytes = Buffer.alloc(tensor.bytes.length);
  for (let row = 0; row < tensor.shape[0]; row++) {
    const within = row % HEAD_SIZE;
    const source = row - within + (within >> 1) + ((within & 1) * HEAD_SIZE) / 2;
    tensor.bytes.copy(bytes, row * rowBytes, source * rowBytes, (source + 1) * rowBytes);
  }
  return { ...tensor, bytes };
}

function norm() {
  const values = Float32Array.from({ length: SHAPE.hidden }, () => (48 + (random() % 32)) / 64);
  return {
    shape: [SHAPE.hidden],
    bf16: Uint16Array.from(values, toBfloat),
    type: "F32",
    bytes: Buffer.from(values.buffer),
  };
}

/** Each tensor with its name in transformers and in llama.cpp. */
function drawTensors() {
  const { layers, hidden, mlp, kvHeads, vocabulary } = SHAPE;
  const inLayer = (layer) =>
    [
      ["input_layernorm", "attn_norm", norm()],
      ["self_attn.q_proj", "attn_q", interleaved(matrix(hidden, hidden))],
      ["self_attn.k_proj", "attn_k", interleaved(matrix(kvHeads * HEAD_SIZE, hidden))],
      ["self_attn.v_proj", "attn_v", matrix(kvHeads * HEAD_SIZE, hidden)],
      ["self_attn.o_proj", "attn_output", matrix(hidden, hidden)],
      ["post_attention_layernorm", "ffn_norm", norm()],
      ["mlp.gate_proj", "ffn_gate", matrix(mlp, hidden)],
      ["mlp.up_proj", "ffn_up", matrix(mlp, hidden)],
      ["mlp.down_proj", "ffn_down", matrix(hidden, mlp)],
    ].map(([name, ggufName, tensor]) => [`layers.${layer}.${name}`, `blk.${layer}.${ggufName}`, tensor]);
  return [
    ["embed_tokens", "token_embd", matrix(vocabulary, hidden)],
    ...Array.from({ length: layers }, (_, layer) => inLayer(layer)).flat(),
    ["norm", "output_norm", norm()],
  ].map(([name, ggufName, tensor]) => ({ ...tensor, name: `model.${name}.weight`, ggufName: `${ggufName}.weight` }));
}

function safetensorsFile(tensors) {
  let end = 0;
  const entries = tensors.map(({ name, shape, bf16 }) => {
    end += bf16.byteLength;
    return [name, { dtype: "BF16", shape, data_offsets: [end - bf16.byteLength, end] }];
  });
  const text = JSON.stringify(Object.fromEntries(entries));
  const header = Buffer.from(text.padEnd(Math.ceil(text.length / 8) * 8));
  const length = Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer);
  return Buffer.concat([length, header, ...tensors.map(({ bf16 }) => Buffer.from(bf16.buffer))]);
}

const folder = process.argv[2] ?? fileURLToPath(new URL("models/135m", import.meta.url));
function write(name, data) {
  writeFileSync(join(folder, `${name}.tmp`), data);
  renameSync(join(folder, `${name}.tmp`), join(folder, name));
}

const tensors = drawTensors();
const byteTokens = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
const specials = ["<unk>", "<s>", "</s>", ...byteTokens];
mkdirSync(folder, { recursive: true });
write("model.safetensors", safetensorsFile(tensors));
write(
  "config.json",
  JSON.stringify({
    architectures: ["LlamaForCausalLM"],
    model_type: "llama",
    num_hidden_layers: SHAPE.layers,
    hidden_size: SHAPE.hidden,
    intermediate_size: SHAPE.mlp,
    num_attention_heads: SHAPE.heads,
    num_key_value_heads: SHAPE.kvHeads,
    vocab_size: SHAPE.vocabulary,
    max_position_embeddings: SHAPE.context,
    rms_norm_eps: EPSILON,
    rope_theta: THETA,
    tie_word_embeddings: true,
  }),
);
write(
  "model-Q4_0.gguf",
  ggufFile(
    {
      "general.architecture": "llama",
      "llama.block_count": SHAPE.layers,
      "llama.embedding_length": SHAPE.hidden,
      "llama.feed_forward_length": SHAPE.mlp,
      "llama.attention.head_count": SHAPE.heads,
      "llama.attention.head_count_kv": SHAPE.kvHeads,
      "llama.context_length": SHAPE.context,
      "llama.attention.layer_norm_rms_epsilon": { f32: EPSILON },
      "llama.rope.freq_base": { f32: THETA },
      "tokenizer.ggml.model": "llama",
      "tokenizer.ggml.tokens": Array.from({ length: SHAPE.vocabulary }, (_, id) => specials[id] ?? `t${id}`),
    },
    tensors.map(({ ggufName, shape, type, bytes }) => ({ name: ggufName, shape, type, bytes })),
  ),
);
console.log(folder);
