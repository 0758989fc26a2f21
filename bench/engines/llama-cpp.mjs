import { availableParallelism } from "node:os";
import { getLlama, LlamaLogLevel } from "node-llama-cpp";
import { CONTEXT_TOKENS, device, measure, modelPath } from "./workload.mjs";

const gpu = device !== "cpu" && "vulkan";
const threads = availableParallelism();
const llama = await getLlama({
  gpu,
  build: "never",
  skipDownload: true,
  maxThreads: threads,
  logLevel: LlamaLogLevel.error,
});
if (gpu && (await llama.getGpuDeviceNames()).length === 0)
  throw new Error("llama.cpp found no Vulkan device, and would have run on the CPU");
const model = await llama.loadModel({ modelPath, gpuLayers: gpu ? "max" : 0, ignoreMemorySafetyChecks: true });
const context = await model.createContext({ contextSize: CONTEXT_TOKENS, threads, ignoreMemorySafetyChecks: true });
const sequence = context.getSequence();
const result = await measure(async function* (prompt) {
  await sequence.clearHistory();
  yield* sequence.evaluate(prompt, { temperature: 0, yieldEogToken: true });
});
console.log(JSON.stringify(result));
await llama.dispose();
