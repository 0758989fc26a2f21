import { defineConfig } from "vitest/config";

// Dawn can abort in a worker thread, so each test file gets a process.
const shared = {
  pool: "forks",
  testTimeout: 120_000,
  hookTimeout: 120_000,
  setupFiles: "tests/support/skip.ts",
  unstubEnvs: true,
  restoreMocks: true,
};

export default defineConfig({
  test: {
    globalSetup: "tests/support/setup.ts",
    maxWorkers: 2,
    reporters: ["default", "./tests/support/skip-reporter.mjs"],
    slowTestThreshold: 10_000,
    projects: [
      { test: { ...shared, name: "quick", include: ["tests/**/*.test.ts"], exclude: ["tests/long/**"] } },
      { test: { ...shared, name: "long", include: ["tests/long/*.test.ts"], testTimeout: 600_000 } },
    ],
  },
});
