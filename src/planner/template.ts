import { storedBytes } from "../graph/format.js";
import type { GraphData, LeafNode } from "../graph/node.js";
import { RegionAllocator } from "./allocator.js";
import { Dataflow } from "./dataflow.js";
import { bindingsOf, type FusedGroup } from "./group.js";
import type { Piece, Program, Region, Slot } from "./program.js";
import { BINDING_ALIGNMENT, type Target } from "./target.js";

/** All that a Program's variants have in common: the schedule, what lives how long, and where the weights are. */
export interface LirTemplate {
  readonly stage: "lir";
  readonly graph: GraphData;
  readonly groups: readonly FusedGroup[];
  readonly rejectedFusions: Program["rejectedFusions"];
  readonly regions: readonly Region[];
  readonly slots: readonly Slot[];
  /** By node, for each leaf that a slot holds. */
  readonly homes: Readonly<Record<number, { readonly slot: number; readonly offset: number }>>;
  /** For each group, the arena values that nothing reads after it. */
  readonly releases: readonly (readonly number[])[];
}

export function planTemplate(
  { graph, groups, rejectedFusions }: Pick<LirTemplate, "graph" | "groups" | "rejectedFusions">,
  target: Target,
): LirTemplate {
  const flow = new Dataflow(graph);
  const allocator = (kind: Region["kind"]): RegionAllocator =>
    new RegionAllocator(kind, target.regionBytes, BINDING_ALIGNMENT);
  const allocators = { param: allocator("weight"), table: allocator("table"), state: allocator("state") };
  const slots: Slot[] = [];
  const homes: Record<number, { slot: number; offset: number }> = {};
  const lastUse = new Map<number, number>();

  for (const [index, group] of groups.entries()) {
    const { block } = graph.nodes[group.clusters[0].members[0]];
    for (const binding of bindingsOf(flow, group, target.regionBytes)) {
      const leaf = flow.leafOf(binding[0])?.leaf;
      if (!leaf) lastUse.set(binding[0], index);
      if (!leaf || leaf.kind === "input" || binding[0] in homes) continue;
      let bytes = 0;
      const pieces = binding.map((id): Piece => {
        const piece = { leaf: (graph.nodes[id] as LeafNode).leaf, ...flow.leafMatrix(id), offset: bytes };
        homes[id] = { slot: slots.length, offset: bytes };
        bytes += storedBytes(piece);
        return piece;
      });
      slots.push({ ...allocators[leaf.kind].allocate(bytes, leaf.name), ...(block ? { block } : {}), pieces });
    }
  }

  for (const output of flow.outputs) lastUse.delete(flow.storageOf(output));
  const releases = groups.map((): number[] => []);
  for (const [id, index] of lastUse) releases[index].push(id);
  const regions = Object.values(allocators).flatMap((kind) => kind.regions);
  return { stage: "lir", graph, groups, rejectedFusions, regions, slots, homes, releases };
}
