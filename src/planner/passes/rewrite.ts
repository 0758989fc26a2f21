import { GraphBuilder, type Tensor } from "../../graph/builder.js";
import { type GraphData, liveNodes, type Node, type OpNode } from "../../graph/node.js";
import { opNamed } from "../../graph/ops/index.js";
import type { Op } from "../../graph/ops/op.js";

/** Builds a node's replacement from its rewritten inputs, or returns nothing to keep the node. */
export type RewriteRule = (graph: GraphBuilder, node: Node, inputs: readonly Tensor[]) => Tensor | undefined;

export function copyNode(graph: GraphBuilder, node: Node, inputs: readonly Tensor[]): Tensor {
  return node.op === "leaf"
    ? graph.leaf(node.leaf, node.shape, node.format)
    : graph.applyUntyped(node.op, inputs, node.attrs);
}

/**
 * The one driver of graph passes: it offers each live node to `rule`, in order, and drops the rest. The result is
 * built through `GraphBuilder`, so every shape rule checks every pass.
 */
export function rewrite(
  source: GraphData,
  rule?: RewriteRule,
  finishOutput?: (graph: GraphBuilder, value: Tensor, node: number) => Tensor,
): GraphData {
  const graph = new GraphBuilder();
  const live = liveNodes(source);
  const replaced: Tensor[] = [];
  for (const [id, node] of source.nodes.entries()) {
    if (!live[id]) continue;
    const inputs = node.inputs.map((input) => replaced[input]);
    graph.block = node.block;
    graph.origin = node.op === "leaf" ? undefined : (node.origin ?? (opNamed(node.op).expand && node.op));
    replaced[id] = rule?.(graph, node, inputs) ?? copyNode(graph, node, inputs);
  }
  for (const { name, node } of source.outputs)
    graph.output(name, finishOutput?.(graph, replaced[node], node) ?? replaced[node]);
  return graph.toJSON();
}

/** Replaces each op for which `expansionOf` has one, and then each such op of the result. */
export function expandAll(source: GraphData, expansionOf: (node: OpNode) => Op<object>["expand"]): GraphData {
  let graph = source;
  const expansion = (node: Node) => (node.op === "leaf" ? undefined : expansionOf(node));
  while (graph.nodes.some(expansion))
    graph = rewrite(graph, (target, node, inputs) => expansion(node)?.(target, inputs, (node as OpNode).attrs));
  return graph;
}
