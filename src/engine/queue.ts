/** Starts jobs in the order that they were added, as many at once as it is wide. One that fails does not stop the next. */
export class Queue {
  readonly #width: number;
  readonly #waiting: { readonly share: number; readonly start: () => void }[] = [];
  #taken = 0;

  constructor(width = 1) {
    this.#width = width;
  }

  /** A job whose signal aborts while it waits leaves the queue. */
  add<T>(job: () => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.#run(job, 1, signal);
  }

  /** With no other job beside it. */
  addAlone<T>(job: () => T | Promise<T>): Promise<T> {
    return this.#run(job, this.#width);
  }

  async #run<T>(job: () => T | Promise<T>, share: number, signal?: AbortSignal): Promise<T> {
    signal?.throwIfAborted();
    await new Promise<void>((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.splice(this.#waiting.indexOf(entry), 1);
        reject(signal?.reason);
      };
      const entry = {
        share,
        start(): void {
          signal?.removeEventListener("abort", leave);
          resolve();
        },
      };
      signal?.addEventListener("abort", leave);
      this.#waiting.push(entry);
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
      this.#waiting.shift()?.start();
    }
  }
}
