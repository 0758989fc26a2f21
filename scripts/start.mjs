// Answers a question with the default plan. If the hub cannot be reached, it runs the bundled model instead.
import { fileURLToPath } from "node:url";
import { generateCommand } from "../dist/node/cli/generate.js";
import { runReporting } from "../dist/node/cli/report.js";

const plan = (name) => fileURLToPath(new URL(`../plans/${name}.yaml`, import.meta.url));
const OPENING = "schema_version: 4\n";

await runReporting(async () => {
  try {
    await generateCommand(plan("default"), { chat: "Why is the sky blue?" });
  } catch (error) {
    if (!["hub_unreachable", "hub_denied", "download_failed"].includes(error.code)) throw error;
    console.error(`The default model cannot be downloaded: ${error.message}`);
    console.error(
      "Running a tiny stand-in instead. It was trained with planrun, and all that it can write is plans.\n",
    );
    process.stdout.write(OPENING);
    await generateCommand(plan("offline"), { prompt: OPENING, temperature: 0.8 });
  }
});
