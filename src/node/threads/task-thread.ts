import { Worker } from "node:worker_threads";
import { Queue } from "../../engine/queue.js";
import { disposedError, messageOf, PlanrunError } from "../../host/errors.js";
import { packagePath } from "../package.js";
import type { Outcome } from "./serve-tasks.js";

export interface ThreadSettings {
  /** A module that calls `serveTasks`, from the package's root. */
  readonly module: string;
  readonly data: () => unknown;
  /** How long one task may take, from its own start. */
  readonly seconds: number;
  /** The error of a task that the thread did not finish. */
  readonly failure: (reason: string) => Error;
}

/**
 * A worker that does one task at a time. If a task takes too long or brings the worker down, that task alone fails, and the
 * next gets a new worker. Only a task under way keeps the process alive.
 */
export class TaskThread<Task, Result> {
  readonly #settings: ThreadSettings;
  readonly #queue = new Queue();
  #worker: Worker | undefined;
  /** Settles the task under way. */
  #settle: ((outcome: Outcome<Result> | Error) => void) | undefined;
  #isClosed = false;

  constructor(settings: ThreadSettings) {
    this.#settings = settings;
    this.#worker = this.#start();
  }

  /** A task whose signal aborts before it starts is dropped. */
  run(task: Task, signal?: AbortSignal, client?: number): Promise<Result> {
    return this.#queue.add(() => this.#perform(task), signal, client);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#stop(disposedError());
  }

  #start(): Worker {
    const { module, data, failure } = this.#settings;
    const worker = new Worker(packagePath(module), { execArgv: [], workerData: data() });
    worker.on("message", (outcome: Outcome<Result>) => worker === this.#worker && this.#settle?.(outcome));
    worker.on("error", (error) => worker === this.#worker && this.#stop(failure(messageOf(error))));
    worker.unref();
    return worker;
  }

  async #stop(reason: Error): Promise<void> {
    const worker = this.#worker;
    this.#worker = undefined;
    this.#settle?.(reason);
    await worker?.terminate();
  }

  async #perform(task: Task): Promise<Result> {
    if (this.#isClosed) throw disposedError();
    const { seconds, failure } = this.#settings;
    this.#worker ??= this.#start();
    this.#worker.postMessage(task);
    const deadline = setTimeout(() => this.#stop(failure(`it took over ${seconds} s`)), 1000 * seconds);
    const outcome = await new Promise<Outcome<Result> | Error>((settle) => {
      this.#settle = settle;
    });
    this.#settle = undefined;
    clearTimeout(deadline);
    if (outcome instanceof Error) throw outcome;
    if ("result" in outcome) return outcome.result;
    const { code, message, hint } = outcome;
    throw code ? new PlanrunError(code, message, { hint }) : failure(message);
  }
}
