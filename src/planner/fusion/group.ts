import type { Dim } from "../../graph/dim.js";
import { storedBytes } from "../../graph/format.js";
import { type Dataflow, opOf } from "../dataflow.js";

/** The nodes that compute one stored value. `members[0]` is that value; the others are inlined into it. */
export interface Cluster {
  readonly members: readonly number[];
  /** How many neighbouring results one work item computes. */
  readonly span: 1 | 2;
  /** Present if reductions are among the members. */
  readonly reduction?: { readonly perRow: boolean; readonly width: Dim };
}

/** What becomes one kernel. Only a linear kernel has several clusters. */
export interface FusedGroup {
  readonly clusters: readonly Cluster[];
}

export function membersOf({ clusters }: FusedGroup): number[] {
  return clusters.flatMap(({ members }) => members);
}

/** The values that these nodes read from memory. A constant is written into the code of any op with a body. */
export function externalInputs(flow: Dataflow, members: readonly number[]): number[] {
  const inside = new Set(members);
  const reads = members.flatMap((id) => {
    const isKernel = opOf(flow.nodes[id])?.kernel !== undefined;
    return flow.nodes[id].inputs.filter(
      (input) => !inside.has(input) && (isKernel || flow.nodes[input].op !== "constant"),
    );
  });
  return [...new Set(reads)];
}

/**
 * The storage that a group touches, as one list per binding. Its private params share a binding if a region can hold
 * them together, which is how Q, K, V and their biases fit the eight bindings that WebGPU guarantees.
 */
export function bindingsOf(flow: Dataflow, group: FusedGroup, regionBytes: number): number[][] {
  const touched = [...externalInputs(flow, membersOf(group)), ...group.clusters.map(({ members }) => members[0])];
  const storage = [...new Set(touched.map((id) => flow.storageOf(id)))].sort((a, b) => a - b);
  const own = storage.filter((id) => flow.isPrivateParam(id));
  const ownBytes = own.reduce((sum, id) => sum + storedBytes(flow.leafMatrix(id)), 0);
  if (own.length === 0 || ownBytes > regionBytes) return storage.map((id) => [id]);
  return [own, ...storage.filter((id) => !own.includes(id)).map((id) => [id])];
}
