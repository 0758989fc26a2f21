import type { Span } from "../../graph/param.js";
import type { PlanData } from "../../plan/schema.js";

export type Topology = PlanData["topology"];

/** A rank's index along each axis. */
export type Coordinates = Topology;

/** The ranks that hold one copy of the model. */
export function replicaSize({ tensor, pipeline, expert }: Topology): number {
  return tensor * pipeline * expert;
}

export function rankAt({ tensor, pipeline, expert }: Topology, at: Coordinates): number {
  return ((at.data * pipeline + at.pipeline) * tensor + at.tensor) * expert + at.expert;
}

export function coordinatesOf({ tensor, pipeline, expert }: Topology, rank: number): Coordinates {
  return {
    tensor: Math.floor(rank / expert) % tensor,
    pipeline: Math.floor(rank / (expert * tensor)) % pipeline,
    expert: rank % expert,
    data: Math.floor(rank / (expert * tensor * pipeline)),
  };
}

/** Contiguous ranges of whole units, the earlier ones taking the remainder. The last unit may be short. */
export function deal(count: number, parts: number, unit = 1): Span[] {
  const units = Math.ceil(count / unit);
  const edge = (part: number): number =>
    Math.min(count, unit * (part * Math.floor(units / parts) + Math.min(part, units % parts)));
  return Array.from({ length: parts }, (_, part) => [edge(part), edge(part + 1)]);
}

/** An axis of the topology has more ranks than the model can be cut for. */
export class SplitError extends Error {
  readonly axis: keyof Topology;

  constructor(axis: keyof Topology, ranks: number, reason: string) {
    super(`topology.${axis} is ${ranks}, and ${reason}`);
    this.axis = axis;
  }
}
