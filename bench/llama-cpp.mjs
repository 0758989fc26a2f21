// One warm run of llama.cpp on the workload of `planrun bench`, printed as JSON.
//
//   node bench/llama-cpp.mjs MODEL.gguf vulkan|cpu PROMPT_TOKENS NEW_TOKENS
import { availableParallelism } from "node:os";
import { getLlama, LlamaLogLevel } from "node-llama-cpp";
import { benchPrompt } from "../dist/node/cli/bench.js";

const [modelPath, backend, promptTokens, newTokens] = process.argv.slice(2);
const gpu = backend === "vulkan" && backend;
const threads = availableParallelism();
const llama = await getLlama({
  gpu,
  build: "never",
  skipDownload: true,
  maxThreads: threads,
  logLevel: LlamaLogLevel.error,
});
const devices = await llama.getGpuDeviceNames();
if (gpu && devices.length === 0) throw new Error("llama.cpp found no Vulkan device, and would have run on the CPU");
const model = await llama.loadModel({ modelPath, gpuLayers: gpu ? "max" : 0, ignoreMemorySafetyChecks: true });
const context = await model.createContext({ contextSize: 512, threads, ignoreMemorySafetyChecks: true });
const sequence = context.getSequence();
const prompt = benchPrompt(Number(promptTokens), model.fileInfo.metadata.tokenizer.ggml.tokens.length);

async function run() {
  await sequence.clearHistory();
  const [tokens, times] = [[], [performance.now()]];
  for await (const token of sequence.evaluate(prompt, { temperature: 0, yieldEogToken: true })) {
    times.push(performance.now());
    if (tokens.push(token) === Number(newTokens)) break;
  }
  return {
    tokens,
    prefill: (1000 * prompt.length) / (times[1] - times[0]),
    decode: (1000 * (tokens.length - 1)) / (times.at(-1) - times[1]),
  };
}

await run();
console.log(JSON.stringify({ ...(await run()), devices }));
await llama.dispose();
