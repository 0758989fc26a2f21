import { Worker } from "node:worker_threads";
import { messageOf, PlanrunError } from "../../host/errors.js";
import type { Grammar, Mask } from "../../host/grammar.js";
import { packagePath } from "../package.js";
import { grammarSchemaOf } from "./schema.js";
import type { Outcome, Task } from "./worker.js";

/** In milliseconds: the longest that one task may take, and that a thread with no grammar open is kept. */
const [TASK_LIMIT, IDLE_LIMIT] = [30_000, 300_000];

const threads = new WeakMap<object, GrammarThread>();

const refusal = (reason: string): PlanrunError =>
  new PlanrunError("input_invalid", `the JSON Schema cannot be honoured: ${reason}`);

/** It answers tasks in order. */
class GrammarThread {
  /** Why it has ended, if it has. */
  end: string | undefined;
  readonly #worker: Worker;
  readonly #waiting: ((outcome: Outcome) => void)[] = [];
  readonly #open = new Set<number>();
  #nextId = 0;
  #timer: NodeJS.Timeout | undefined;

  constructor(vocabulary: readonly Uint8Array[]) {
    this.#worker = new Worker(packagePath("dist/node/grammar/worker.js"), {
      execArgv: [],
      workerData: vocabulary,
    });
    this.#worker.on("error", (error) => this.#stop(messageOf(error)));
    this.#worker.on("message", (outcome: Outcome) => {
      this.#waiting.shift()?.(outcome);
      this.#watch();
    });
    this.#worker.unref();
  }

  async open(schema: string, narrowed: string): Promise<Grammar> {
    const id = this.#nextId++;
    let mask = (await this.#ask(id, { kind: "open", schema, narrowed }, () => this.#open.add(id))) as Mask;
    return {
      get mask() {
        return mask;
      },
      advance: async (token) => {
        mask = (await this.#ask(id, { kind: "advance", token })) as Mask;
      },
      verify: async () => void (await this.#ask(id, { kind: "verify" })),
      close: () => void this.#ask(id, { kind: "close" }, () => this.#open.delete(id)).catch(() => {}),
    };
  }

  #ask(id: number, task: Task, onDone?: () => void): Promise<Mask | undefined> {
    if (this.end !== undefined) return Promise.reject(refusal(this.end));
    this.#worker.postMessage([id, task]);
    return new Promise((resolve, reject) => {
      const answer = ({ mask, error }: Outcome): void => {
        if (error === undefined) {
          onDone?.();
          resolve(mask);
        } else reject(refusal(error));
      };
      if (this.#waiting.push(answer) === 1) this.#watch();
    });
  }

  /** The timer of a task under way is what keeps the process alive for it. */
  #watch(): void {
    clearTimeout(this.#timer);
    if (this.#waiting.length > 0)
      this.#timer = setTimeout(() => this.#stop(`a grammar took over ${TASK_LIMIT / 1000} s`), TASK_LIMIT);
    else if (this.#open.size === 0) this.#timer = setTimeout(() => this.#stop("it was idle"), IDLE_LIMIT).unref();
  }

  #stop(reason: string): void {
    this.end = reason;
    clearTimeout(this.#timer);
    for (const answer of this.#waiting.splice(0)) answer({ error: reason });
    void this.#worker.terminate();
  }
}

export function openGrammar(vocabulary: readonly Uint8Array[], schema: object): Promise<Grammar> {
  let texts: [string, string];
  try {
    const narrowed = grammarSchemaOf(schema);
    texts = [JSON.stringify(schema), narrowed];
  } catch (error) {
    throw refusal(messageOf(error));
  }
  const known = threads.get(vocabulary);
  const thread = known && known.end === undefined ? known : new GrammarThread(vocabulary);
  threads.set(vocabulary, thread);
  return thread.open(...texts);
}
