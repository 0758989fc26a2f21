import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { readModel } from "../src/models/model.js";
import { nodeHost } from "../src/node/host.js";
import { loadEmbedder, validatePlan } from "../src/node/index.js";
import { CPU } from "./support/devices.js";
import { familyPath } from "./support/families.js";
import { withMetadata } from "./support/gguf.js";
import { editedModel, logitsOf, planOf, scratchFile, withKeys, withTensor } from "./support/models.js";

// Nothing that a checkpoint states about its result is passed over.

const read = (model) => readModel(nodeHost, model, undefined, {});
const gguf = (family, keys) => scratchFile("a.gguf", withMetadata(keys)(readFileSync(familyPath(`${family}.gguf`))));
const blocksOf = async (model) => (await read(model)).graph.blocks;

describe("safetensors", () => {
  const withExtra = (name) =>
    editedModel(familyPath("qwen2"), { "model.safetensors": withTensor(name, "model.norm.weight") });

  it.each([
    "model.layers.0.self_attn.o_proj.bias",
    "model.layers.1.self_attn.q_norm.weight",
    "model.layers.0.mlp.up_proj.lora_A.weight",
    "model.norm.bias",
    "lm_head.bias",
  ])("refuses the tensor %s", (name) => expect(read(withExtra(name))).rejects.toThrow(`"${name}"`));

  it.each(["model.layers.0.self_attn.rotary_emb.inv_freq", "visual.blocks.0.norm.weight", "v_head.summary.bias"])(
    "leaves the tensor %s",
    async (name) => expect(await blocksOf(withExtra(name))).toEqual(await blocksOf(familyPath("qwen2"))),
  );

  it.each([
    [{ attention_bias: false }, /_proj.bias/],
    [{ mlp_bias: false }, /mlp.\w+.bias/],
    [{ tie_word_embeddings: true }, /"lm_head.weight" differs/],
  ])("refuses %j, which the tensors belie", (keys, says) =>
    expect(logitsOf(editedModel("llama-biased", { "config.json": withKeys(keys) }), {}, [1])).rejects.toThrow(says),
  );

  it("reads Python's Infinity and NaN, and takes neither for a setting's default", async () => {
    const edited = (text) =>
      editedModel("llama-tied", { "config.json": (bytes) => `${bytes}`.replace(/}\s*$/, `,${text}}`) });
    expect(await blocksOf(edited('"limit": [-Infinity, Infinity, NaN, "NaN"]'))).toEqual(
      await blocksOf(edited('"a": 1')),
    );
    await expect(read(edited('"rms_norm_eps": NaN'))).rejects.toThrow("rms_norm_eps");
  });

  it.each([
    [{ do_sample: true }, 50],
    [{ do_sample: true, top_k: null }, undefined],
    [{ do_sample: true, top_k: 7 }, 7],
    [{}, undefined],
  ])("under the generation config %j has top_k %s, as transformers does", async (keys, expected) => {
    const model = editedModel("llama-tied", { "generation_config.json": JSON.stringify(keys) });
    expect((await read(model)).defaults.settings.top_k).toBe(expected);
  });

  it("names a generation setting that it does not apply", async () => {
    const model = editedModel("llama-tied", { "generation_config.json": '{"num_beams": 1, "suppress_tokens": [4]}' });
    expect((await validatePlan(planOf({ model }))).diagnostics).toMatchObject([
      { code: "setting_unapplied", message: expect.stringContaining("suppress_tokens") },
    ]);
  });
});

describe("an encoder with a task head", () => {
  const withHead = withTensor("classifier.bias", "embeddings.LayerNorm.bias");
  const embedder = (edits) =>
    loadEmbedder(planOf({ device: CPU }), {
      model: {
        source: editedModel("../onnx/bert", { "model.safetensors": withHead, ...edits }),
        file: "model.safetensors",
      },
    });

  it("is not embedded", () =>
    expect(embedder({ "modules.json": null, "1_Pooling/config.json": null })).rejects.toThrow(
      /task head \("classifier.bias"/,
    ));

  it("is embedded if its authors say how to pool it, though not from another tokenizer's ids", async () => {
    const own = await embedder({});
    expect((await own.embed([[2, 7, 3]])).tokens).toEqual([3]);
    await expect(own.embed([[7, 8, 9]])).rejects.toMatchObject({
      hint: expect.stringContaining("check_embedding_ctx_length=False"),
    });
    await own.dispose();
  });
});

describe("GGUF", () => {
  const [base, localBase, factor] = ["freq_base", "freq_base_swa", "scaling.factor"].map((key) => `gemma3.rope.${key}`);
  const bare = {
    [base]: undefined,
    [localBase]: undefined,
    [factor]: undefined,
    "gemma3.rope.scaling.type": undefined,
  };
  const flat = { [base]: { f32: 1e6 }, [localBase]: { f32: 1e4 } };
  const long = { "gemma3.context_length": 131072 };

  it.each([
    [
      "nested bases",
      { "gemma3.rope.global.freq_base": { f32: 5e5 }, "gemma3.rope.local.freq_base": { f32: 300 } },
      { [base]: { f32: 5e5 }, [localBase]: { f32: 300 } },
    ],
    ["no base", {}, flat],
    ["no scaling at 131,072 tokens", long, { ...flat, ...long, [factor]: { f32: 8 } }],
  ])("reads a Gemma 3 of Ollama's with %s", async (_, ollamas, usual) => {
    const [own, expected, other] = await Promise.all(
      [ollamas, usual, { ...usual, [base]: { f32: 1e4 } }].map((keys) =>
        blocksOf(gguf("gemma3_text", { ...bare, ...keys })),
      ),
    );
    expect(own).toEqual(expected);
    expect(own).not.toEqual(other);
  });

  it("reads a count that is stated for each layer", async () => {
    const expected = await blocksOf(familyPath("qwen2.gguf"));
    const { heads } = expected.find(({ kind }) => kind === "attention").state;
    expect(await blocksOf(gguf("qwen2", { "qwen2.attention.head_count_kv": [heads, heads] }))).toEqual(expected);
  });

  it.each([
    ["qwen2", { "qwen2.attention.head_count_kv": [1, 2] }, "layers that differ"],
    ["qwen2", { "qwen2.attention.layer_norm_rms_epsilon": undefined }, "epsilon"],
    ["qwen2", { "qwen2.rope.theta": { f32: 5 } }, "rope.theta"],
    ["qwen2", { "qwen2.logit_scale": { f32: 8 } }, "logit_scale"],
    ["qwen2", { "qwen2.rope.scaling.attn_factor": { f32: 2 } }, "attn_factor"],
    ["mixtral", { "llama.expert_used_count": undefined }, "expert_used_count"],
  ])("refuses a %s with %o", (family, keys, says) => expect(read(gguf(family, keys))).rejects.toThrow(says));
});
