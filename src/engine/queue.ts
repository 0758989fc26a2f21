interface Waiting {
  readonly share: number;
  readonly client: number | undefined;
  /** Each round has at most one job of a client. */
  readonly round: number;
  start(): void;
}

/**
 * Starts jobs in the order that they were added, as many at once as it is wide. One that fails does not stop the next.
 * The jobs of different clients take turns.
 */
export class Queue {
  readonly #width: number;
  readonly #waiting: Waiting[] = [];
  /** That of the job that was started last. */
  #round = 0;
  #taken = 0;

  constructor(width = 1) {
    this.#width = width;
  }

  /** A job whose signal aborts while it waits leaves the queue. */
  add<T>(job: () => T | Promise<T>, signal?: AbortSignal, client?: number): Promise<T> {
    return this.#run(job, 1, signal, client);
  }

  /** With no other job beside it. */
  addAlone<T>(job: () => T | Promise<T>): Promise<T> {
    return this.#run(job, this.#width);
  }

  async #run<T>(job: () => T | Promise<T>, share: number, signal?: AbortSignal, client?: number): Promise<T> {
    signal?.throwIfAborted();
    await new Promise<void>((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.splice(this.#waiting.indexOf(entry), 1);
        reject(signal?.reason);
      };
      const entry = {
        share,
        client,
        round: 1 + (this.#waiting.findLast((other) => other.client === client)?.round ?? this.#round),
        start(): void {
          signal?.removeEventListener("abort", leave);
          resolve();
        },
      };
      signal?.addEventListener("abort", leave);
      this.#waiting.splice(this.#waiting.findLastIndex(({ round }) => round <= entry.round) + 1, 0, entry);
      this.#startNext();
    });
    try {
      return await job();
    } finally {
      this.#taken -= share;
      this.#startNext();
    }
  }

  #startNext(): void {
    while (this.#waiting.length > 0 && this.#taken + this.#waiting[0].share <= this.#width) {
      this.#taken += this.#waiting[0].share;
      this.#round = this.#waiting[0].round;
      this.#waiting.shift()?.start();
    }
  }
}
