/** Ends a run that had no WebGPU adapter with a list of what was therefore not tested. */
export default class SkipReporter {
  onTestRunEnd(modules) {
    const skipped = modules.flatMap((module) =>
      [...module.children.allTests("skipped")]
        .filter(({ fullName }) => fullName.includes("webgpu"))
        .map(({ fullName }) => `${module.relativeModuleId} > ${fullName}`),
    );
    if (process.env.PLANRUN_TEST_ADAPTER || skipped.length === 0) return;
    const rule = "!".repeat(100);
    console.warn(skipped.map((name) => `SKIPPED ${name}`).join("\n"));
    console.warn(
      `${rule}\nTHE ${skipped.length} WEBGPU TESTS ABOVE WERE SKIPPED: there is no adapter, and no software driver could be had.`,
    );
    console.warn(`See "npx planrun devices" and "npm run drivers".\n${rule}`);
  }
}
