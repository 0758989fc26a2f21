import { parentPort } from "node:worker_threads";
import { type ErrorCode, messageOf, PlanrunError } from "../../host/errors.js";

export type Outcome<Result> =
  { readonly result: Result } | { readonly message: string; readonly code?: ErrorCode; readonly hint?: string };

/** The worker's side of a `TaskThread`. */
export function serveTasks<Task, Result>(perform: (task: Task) => Result | Promise<Result>): void {
  const outcomeOf = async (task: Task): Promise<Outcome<Result>> => {
    try {
      return { result: await perform(task) };
    } catch (error) {
      const { code, hint } = error instanceof PlanrunError ? error : {};
      return { message: messageOf(error), code, hint };
    }
  };
  parentPort?.on("message", async (task: Task) => parentPort?.postMessage(await outcomeOf(task)));
}
