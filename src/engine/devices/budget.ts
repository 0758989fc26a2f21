import { PlanrunError } from "../../host/errors.js";
import { formatBytes } from "../../host/text.js";
import type { Region } from "../../planner/program.js";

/** The bytes that all who share a device may allocate together. A validated plan stays within them, and this holds it to that. */
export class Budget {
  readonly #device: string;
  readonly #limit: number;
  #used = 0;

  constructor(device: string, limit: number) {
    this.#device = device;
    this.#limit = limit;
  }

  take({ id, bytes }: Region): void {
    if (this.#used + bytes > this.#limit) {
      const used = `${formatBytes(this.#used)} of its budget of ${formatBytes(this.#limit)}`;
      throw new PlanrunError(
        "out_of_memory",
        `${id} needs ${formatBytes(bytes)}, and ${this.#device} has used ${used}`,
      );
    }
    this.#used += bytes;
  }

  giveBack({ bytes }: Region): void {
    this.#used -= bytes;
  }
}
