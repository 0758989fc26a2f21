import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { openTensorFile } from "../../src/engine/tasks/graphs/open-graph.js";
import { readParam } from "../../src/graph/param.js";
import { nodeHost } from "../../src/node/host.js";
import { loadEmbedder } from "../../src/node/index.js";
import fixture from "../fixtures/encoders.json";
import { planrunJson } from "../support/cli.js";
import { CPU, WEBGPU } from "../support/devices.js";
import { planFile, planOf, scratchFolder } from "../support/models.js";
import { relativeError } from "../support/numbers.js";

/** The folder that `python tests/fixtures/make_encoders.py FOLDER` has written. */
const { PLANRUN_TEST_RESNET: resnet } = process.env;

describe.each([CPU, WEBGPU])("on $backend", (device) => {
  it.each(["sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"])(
    "%s gives the Python reference's embeddings, in batches of several shapes",
    async (model) => {
      // Xenova's copy states no length, and would read 512 tokens where the reference reads 256.
      const limits = { dims: { [model.startsWith("Xenova") ? "sequence_length" : "sequence"]: 256 } };
      const embedder = await loadEmbedder(planOf({ device, limits }), { model });
      let worst = 0;
      for (const [start, end] of [
        [0, 1],
        [0, 4],
        [2, 5],
      ]) {
        const { embeddings } = await embedder.embed(fixture.texts.slice(start, end));
        worst = Math.max(
          worst,
          ...embeddings.flatMap((vector, at) =>
            fixture.embeddings[start + at].map((value, index) => Math.abs(vector[index] - value)),
          ),
        );
      }
      await embedder.dispose();
      console.log(`${model} on ${device.backend}: ${worst.toExponential(1)}`);
      expect(worst).toBeLessThan(1e-3);
    },
  );

  it.runIf(resnet)("an exported ResNet-18 gives PyTorch's logits", async () => {
    const outputs = join(scratchFolder(), "out.safetensors");
    await planrunJson([
      "run",
      planFile({ device, model: resnet }),
      "--inputs",
      join(resnet, "inputs.safetensors"),
      "--outputs",
      outputs,
    ]);
    const logitsIn = async (path) => readParam((await openTensorFile(nodeHost, path)).get("logits"));
    const error = relativeError(await logitsIn(outputs), await logitsIn(join(resnet, "expected.safetensors")));
    console.log(`ResNet-18 on ${device.backend}: ${error.toExponential(1)}`);
    expect(error).toBeLessThan(1e-4);
  });
});
