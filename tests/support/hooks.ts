import { afterAll, beforeEach } from "vitest";
import { cleanUp } from "./cleanup.js";

afterAll(cleanUp);

// A test that needs a WebGPU adapter has "webgpu" in its name, or in its suite's.
beforeEach(({ task, skip }) => skip(!process.env.PLANRUN_TEST_ADAPTER && task.fullTestName.includes("webgpu")));
