import { elementCount } from "../../graph/dim.js";
import type { TensorArray } from "../../graph/param.js";
import { PlanrunError } from "../../host/errors.js";
import { sum } from "../../host/numbers.js";
import { EXCHANGE, type Transport } from "../../host/transport.js";
import type { Exchange } from "../../planner/program.js";

/** The ranks that a Program's exchanges name, which are numbered from `first`. */
export interface Peers {
  readonly transport: Transport;
  readonly first: number;
}

function add(whole: TensorArray, part: TensorArray): void {
  for (let at = 0; at < whole.length; at++) whole[at] += part[at];
}

function raise(whole: TensorArray, part: TensorArray): void {
  for (let at = 0; at < whole.length; at++) whole[at] = Math.max(whole[at], part[at]);
}

function joined(parts: readonly TensorArray[], rows: number, whole: TensorArray): void {
  for (let [row, at] = [0, 0]; row < rows; row++) {
    for (const part of parts) {
      const width = part.length / rows;
      whole.set(part.subarray(row * width, (row + 1) * width), at);
      at += width;
    }
  }
}

/** Sends this rank's part, and gives the result, of this shape, if the rank is to have one. */
export async function exchange(
  { transport, first }: Peers,
  { to, from, combine }: Exchange,
  own: TensorArray | undefined,
  shape: readonly number[],
): Promise<TensorArray | undefined> {
  for (const rank of to) transport.send(first + rank, EXCHANGE, own);
  if (from.length === 0) return undefined;
  const parts = (await Promise.all(from.map((rank) => transport.receive(first + rank, EXCHANGE)))) as TensorArray[];
  const lengths = parts.map(({ length }) => length);
  if ((combine === "join" ? [sum(lengths)] : lengths).some((length) => length !== elementCount(shape)))
    throw new PlanrunError("rank_failed", "the ranks are out of step", { hint: "every rank must make the same calls" });
  const whole = new (parts[0] instanceof Int32Array ? Int32Array : Float32Array)(elementCount(shape));
  if (combine === "join") joined(parts, shape[0], whole);
  else {
    whole.set(parts[0]);
    for (let index = 1; index < parts.length; index++) (combine === "max" ? raise : add)(whole, parts[index]);
  }
  return whole;
}
