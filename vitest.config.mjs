import { resolve } from "node:path";
import { defineConfig } from "vitest/config";

// Dawn can abort in a worker thread, so tests run in processes.
const shared = {
  pool: "forks",
  testTimeout: 120_000,
  hookTimeout: 120_000,
  setupFiles: "tests/support/hooks.ts",
  unstubEnvs: true,
  restoreMocks: true,
};

// Tiny models take far longer to compile than to run, so lavapipe leaves out LLVM's optimizer, and keeps that code apart.
const QUICK_DRIVER = { GALLIVM_PERF: "nopt", MESA_SHADER_CACHE_DIR: resolve("node_modules/.cache") };

// The files that have more cases than the quick tests have time for.
const SCALED = [
  "tests/{kernels,property}/*.test.ts",
  "tests/gguf/files.test.ts",
  "tests/{batching,data-parallel,drafting,families,gradients,hardware-paths,lora,models,not-finite,onnx,pin,pipelines,prefix-cache,quantized,ranks,replay,server,submissions,training}.test.ts",
];

// These would take the quick tests past five minutes on two busy cores.
const WIDE = [
  "tests/property/{calls,decode,deployments,families,plans,residency,scheduler,schemas,search}.test.ts",
  "tests/{conversations,data-parallel,dialects,dispose,docs,examples,expert-device,hardware-paths,lora,real-shapes,not-finite,onnx-quantized,pack,pin,speed,training,tuning}.test.ts",
  "tests/{cli,encoders,families,media-commands,media-files,server,speech,vision}.test.ts",
  "tests/gguf/files.test.ts",
  "tests/{deployment-files,deployment-server,deployments,download,quantized,text-commands}.test.ts",
  "tests/{drafting,files,gate,perplexity,pipelines,prefix-cache,ranks,replay,residency,stages,submissions,text-models,tokenizers}.test.ts",
];

// Files take turns in one process, where the compiler is already loaded and optimized.
const quick = { ...shared, env: QUICK_DRIVER, isolate: false, execArgv: ["--max-semi-space-size=64"] };

export default defineConfig({
  test: {
    globalSetup: "tests/support/setup.ts",
    maxWorkers: 2,
    reporters: ["default", "./tests/support/skip-reporter.mjs"],
    slowTestThreshold: 10_000,
    projects: [
      {
        test: {
          ...quick,
          name: "quick",
          include: ["tests/**/*.test.ts"],
          exclude: ["tests/{clients,long}/**", ...WIDE],
        },
      },
      { test: { ...quick, name: "wide", include: WIDE } },
      {
        test: {
          ...shared,
          name: "long",
          env: { PLANRUN_TEST_THOROUGH: "1" },
          include: ["tests/long/*.test.ts", ...SCALED],
          testTimeout: 600_000,
        },
      },
    ],
  },
});
