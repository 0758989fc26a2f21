import { PlanrunError } from "../../host/errors.js";
import { formatBytes } from "../../host/text.js";
import { dotted, type Path } from "../../plan/diagnostic.js";

/** One of a plan's budgets is below the least that would do. */
export class BudgetError extends PlanrunError {
  readonly path: Path;

  constructor(path: Path, budget: number, least: number, what: string) {
    super(
      "does_not_fit",
      `the least that would do is ${least} bytes (${formatBytes(least)}), for ${what}, and ${dotted(path)} is ${budget} (${formatBytes(budget)})`,
    );
    this.path = path;
  }
}

export function demandBudget(path: Path, budget: number | undefined, least: number, what: string): void {
  if (budget !== undefined && budget < least) throw new BudgetError(path, budget, least, what);
}
