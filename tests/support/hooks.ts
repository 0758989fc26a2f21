import { afterAll, beforeEach, expect } from "vitest";
import { cleanUp } from "./cleanup.js";

afterAll(cleanUp);

const bytesOf = ({ buffer, byteOffset, byteLength }) => Buffer.from(buffer, byteOffset, byteLength);
const sameBytes = (a, b) => ArrayBuffer.isView(a) && a.constructor === b?.constructor && bytesOf(a).equals(bytesOf(b));

// Vitest compares typed arrays slowly, an element at a time. Only those whose bytes differ need that.
expect.addEqualityTesters([(a, b) => sameBytes(a, b) || undefined]);

// A test that needs a WebGPU adapter has "webgpu" in its name, or in its suite's.
beforeEach(({ task, skip }) => skip(!process.env.PLANRUN_TEST_ADAPTER && task.fullTestName.includes("webgpu")));
