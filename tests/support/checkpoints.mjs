import { closeSync, mkdirSync, openSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";

/** The tensors of a Llama, or with `experts`, of a Qwen3 with routed experts. */
function shapesOf({ layers, hidden, mlp, heads, kvHeads = heads, headSize = hidden / heads, vocabulary, experts }) {
  const feedForward = (prefix) => [
    [`${prefix}gate_proj`, [mlp, hidden]],
    [`${prefix}up_proj`, [mlp, hidden]],
    [`${prefix}down_proj`, [hidden, mlp]],
  ];
  const routed = () => [
    ["self_attn.q_norm", [headSize]],
    ["self_attn.k_norm", [headSize]],
    ["mlp.gate", [experts, hidden]],
    ...Array.from({ length: experts }, (_, expert) => feedForward(`mlp.experts.${expert}.`)).flat(),
  ];
  const inLayer = [
    ["input_layernorm", [hidden]],
    ["post_attention_layernorm", [hidden]],
    ["self_attn.q_proj", [heads * headSize, hidden]],
    ["self_attn.k_proj", [kvHeads * headSize, hidden]],
    ["self_attn.v_proj", [kvHeads * headSize, hidden]],
    ["self_attn.o_proj", [hidden, heads * headSize]],
    ...(experts ? routed() : feedForward("mlp.")),
  ];
  const all = Array.from({ length: layers }, (_, layer) =>
    inLayer.map(([name, shape]) => [`layers.${layer}.${name}`, shape]),
  );
  return [["embed_tokens", [vocabulary, hidden]], ["norm", [hidden]], ...all.flat()].map(([name, shape]) => [
    `model.${name}.weight`,
    shape,
  ]);
}

function configOf({
  layers,
  hidden,
  mlp,
  heads,
  kvHeads = heads,
  headSize = hidden / heads,
  vocabulary,
  experts,
  active,
  context = 4096,
}) {
  return {
    model_type: experts ? "qwen3_moe" : "llama",
    num_hidden_layers: layers,
    hidden_size: hidden,
    intermediate_size: mlp,
    num_attention_heads: heads,
    num_key_value_heads: kvHeads,
    head_dim: headSize,
    vocab_size: vocabulary,
    max_position_embeddings: context,
    tie_word_embeddings: true,
    ...(experts && {
      num_experts: experts,
      num_experts_per_tok: active,
      moe_intermediate_size: mlp,
      norm_topk_prob: true,
    }),
  };
}

/** Each tensor repeats a pool of random values from an offset of its own. With `headersOnly` the file is sparse. */
function writeShard(path, tensors, pool, next, headersOnly) {
  let end = 0;
  const entries = tensors.map(([name, shape]) => {
    const start = end;
    end += 4 * shape.reduce((a, b) => a * b);
    return [name, { dtype: "F32", shape, data_offsets: [start, end] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const file = openSync(path, "w");
  writeSync(file, Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer), header]));
  if (headersOnly) writeSync(file, Buffer.alloc(1), 0, 1, 7 + header.length + end);
  for (const [
    ,
    {
      shape,
      data_offsets: [from, to],
    },
  ] of headersOnly ? [] : entries) {
    const source = shape.length === 1 ? pool.slice(0, 2 ** 14).map((value) => 1 + 2 * value) : pool;
    for (let left = (to - from) / 4; left > 0; )
      left -= writeSync(file, source.subarray(Math.floor((next() * source.length) / 2)).subarray(0, left)) / 4;
  }
  closeSync(file);
}

/** Writes a random f32 checkpoint of this shape. Its tensors are dealt round `shards` files. */
export function writeCheckpoint(folder, shape, { shards = 1, seed = 1, headersOnly = false } = {}) {
  let state = seed;
  const next = () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647;
  };
  const pool = Float32Array.from(
    { length: shape.hidden > 256 ? 4_000_037 : 100_003 },
    () => ((2 * next() - 1) * 1.8) / Math.sqrt(shape.hidden),
  );
  const tensors = shapesOf(shape);
  const nameOf = (index) => (shards === 1 ? "model.safetensors" : `model-${index % shards}.safetensors`);
  mkdirSync(folder, { recursive: true });
  for (let shard = 0; shard < shards; shard++)
    writeShard(
      join(folder, nameOf(shard)),
      tensors.filter((_, index) => index % shards === shard),
      pool,
      next,
      headersOnly,
    );
  const weight_map = Object.fromEntries(tensors.map(([name], index) => [name, nameOf(index)]));
  if (shards > 1) writeFileSync(join(folder, "model.safetensors.index.json"), JSON.stringify({ weight_map }));
  writeFileSync(join(folder, "config.json"), JSON.stringify(configOf(shape)));
  return folder;
}
