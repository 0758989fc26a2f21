import type { Program, Variant } from "../../planner/program.js";
import type { Results, RunRequest } from "./pass.js";

/** What takes a model's steps: an executor, or something that stands in front of one or several. */
export interface Runner {
  readonly program: Pick<Program, "variants">;
  /** How many chunks of a prompt it would like at once, if more than its variant carries. */
  readonly chunksPerStep?: number;
  /** As many passes as the variant can carry, in order. `checkpoint` may throw between their stages. */
  runTogether(variant: Variant, requests: readonly RunRequest[], checkpoint?: () => void): Promise<Results[]>;
}
