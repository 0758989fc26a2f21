import { readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { describe, expect, it } from "vitest";
import { loadEmbedder } from "../src/node/index.js";
import { CPU, DEVICES, WEBGPU } from "./support/devices.js";
import { runs, THOROUGH } from "./support/effort.js";
import { expectedOf, familyPath } from "./support/families.js";
import { editedModel, GREEDY, logitsOf, modelPath, planOf, withHeader, withModel } from "./support/models.js";
import { checkpoint, DENSE, PROMPT } from "./support/residency.js";

// Nothing that overflows or is not finite becomes a token or a vector.

const INVALID = { code: "logits_invalid" };
const SPECIALS = {
  F32: { NaN: 0xffc00000, Infinity: 0x7f800000, "-Infinity": 0xff800000 },
  BF16: { NaN: 0xffc0, Infinity: 0x7f80, "-Infinity": 0xff80 },
  F16: { NaN: 0xfe00, Infinity: 0x7c00, "-Infinity": 0xfc00 },
};

/** A copy of a checkpoint, in which one tensor's first value is a special one. */
const spoilt = (model, name, value) =>
  editedModel(model, {
    "model.safetensors": withHeader((header, data) => {
      const { dtype, data_offsets } = header[name];
      data.writeUIntLE(SPECIALS[dtype][value], data_offsets[0], dtype === "F32" ? 4 : 2);
    }),
  });

function tensorNames(model) {
  const bytes = readFileSync(join(model, "model.safetensors"));
  return Object.keys(JSON.parse(bytes.subarray(8, 8 + bytes.readUInt32LE()))).filter((name) => name !== "__metadata__");
}

/** One of each kind: the last, whose fault has the fewest layers in which to show. */
const oneOfEach = (names) => [...new Map(names.map((name) => [name.replace(/\d+/g, ""), name])).values()];

describe.each(DEVICES)("on $backend", (device) => {
  it.each(THOROUGH || device === CPU ? ["gemma3_text", "mixtral", "qwen3_5_text", "gpt2"] : ["qwen3_5_text"])(
    "a NaN or an infinity in any tensor of %s is an error, unless nothing reads it",
    async (family) => {
      const [model, { prompt }] = [familyPath(family), expectedOf(family)];
      let errors = 0;
      const names = oneOfEach(tensorNames(model)).filter((_, index) => device !== WEBGPU || index % runs(4, 1) === 0);
      for (const [index, name] of names.entries()) {
        const keys = { device, limits: { context_tokens: 16, kv_dtype: ["f16", "q8", "f32"][(index >> 2) % 3] } };
        for (const value of THOROUGH
          ? [Number.NaN, Infinity, -Infinity]
          : [[Number.NaN, Infinity, -Infinity][index % 3]]) {
          const outcome = await logitsOf(spoilt(model, name, value), keys, prompt.slice(0, 9)).catch((error) => error);
          if (outcome instanceof Error) {
            expect(outcome, `${value} in ${name}`).toMatchObject(INVALID);
            errors++;
          } else expect(outcome, `${value} in ${name}`).toEqual(await logitsOf(model, keys, prompt.slice(0, 9)));
        }
      }
      expect(errors).toBeGreaterThan(names.length / 2);
    },
  );

  it("values beyond f16 give the right tokens in a wider cache, and in f16 an error that names the key", async () => {
    const model = checkpoint({ ...DENSE, layers: 1 });
    // The same function: powers of two cancel exactly.
    const loud = editedModel(model, {
      "model.safetensors": withHeader((header, data) => {
        for (const [part, factor] of Object.entries({ v_proj: 2 ** 17, o_proj: 2 ** -17 })) {
          const [start, end] = header[`model.layers.0.self_attn.${part}.weight`].data_offsets;
          for (let at = start; at < end; at += 4) data.writeFloatLE(data.readFloatLE(at) * factor, at);
        }
      }),
    });
    const logits = (folder, kv_dtype) => logitsOf(folder, { device, limits: { kv_dtype } }, PROMPT);
    for (const kv_dtype of ["f32", "q8"]) expect(await logits(loud, kv_dtype)).toEqual(await logits(model, kv_dtype));
    await expect(logits(loud, "f16")).rejects.toMatchObject({
      ...INVALID,
      message: expect.stringContaining("limits.kv_dtype"),
    });
  });

  it("a penalty that overflows a score is an error", () =>
    withModel(modelPath("gpt2"), { device }, (session) =>
      expect(
        session.generate(PROMPT, { ...GREEDY, repetitionPenalty: 3e38, maxTokens: 1 }).result,
      ).rejects.toMatchObject(INVALID),
    ));

  it("an encoder with a NaN gives no vector", async () => {
    const model = spoilt(resolve("tests/fixtures/onnx/bert"), "encoder.layer.1.intermediate.dense.bias", Number.NaN);
    const embedder = await loadEmbedder(planOf({ device }), { model });
    await expect(embedder.embed(["a cat"])).rejects.toMatchObject(INVALID);
    await embedder.dispose();
  });
});

it.each(["prefer_native", "force_common"])(
  "with %s, the NaNs that one prompt leaves in a slot do not fail the next",
  async (kernel_dispatch) => {
    // Token 0's embedding is spoilt, and the head is another matrix.
    const model = spoilt(familyPath("mistral"), "model.embed_tokens.weight", Number.NaN);
    const keys = { device: CPU, compile: { kernel_dispatch } };
    const expected = await logitsOf(model, keys, [1, 2]);
    await withModel(model, keys, async (session) => {
      await expect(session.generate([1, 2, 3, 0, 5, 6]).result).rejects.toMatchObject(INVALID);
      expect((await session.generate([1, 2], { maxTokens: 1, logits: true }).result).logits).toEqual(expected);
    });
  },
);
