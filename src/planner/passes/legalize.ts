import { DOCUMENT_OPS } from "../../graph/document/schema.js";
import type { GraphData, OpNode } from "../../graph/node.js";
import { OPS, type OpName, opNamed } from "../../graph/ops/index.js";
import { PlanrunError } from "../../host/errors.js";
import { demandAmong } from "../../host/options.js";
import { expandAll, rewrite } from "./rewrite.js";

const POLICIES = ["prefer_native", "force_common", "force_native"] as const;

/** Whether an op that has both runs as its tuned kernel or as its expansion. */
export type KernelDispatch = (typeof POLICIES)[number];

export interface KernelDispatchConfig {
  readonly policy: KernelDispatch;
  /** By op. */
  readonly overrides?: Readonly<Record<string, KernelDispatch>>;
}

export interface Legality {
  /** Absent: all. */
  readonly supportedOps?: readonly string[];
  readonly kernelDispatch: KernelDispatch;
  readonly kernelOverrides: Readonly<Record<string, KernelDispatch>>;
}

/** These compute nothing, so every target has them. */
const STRUCTURAL: readonly string[] = [
  "constant",
  "size",
  "reshape",
  "stored",
  "guard",
  "stop_gradient",
  "nan_unless_finite",
  "exchange",
];

/** The name in a graph document stands for the op that it makes, too. */
function opsCalled(name: string): string[] {
  return [name, DOCUMENT_OPS.get(name)?.op ?? name];
}

export function checkLegality({ supportedOps = [], kernelDispatch, kernelOverrides }: Legality): void {
  for (const op of [...supportedOps, ...Object.keys(kernelOverrides)]) demandAmong("op", op, Object.keys(OPS));
  for (const policy of [kernelDispatch, ...Object.values(kernelOverrides)])
    demandAmong("kernel dispatch", policy, POLICIES);
}

/**
 * Leaves only ops with a body or a kernel. An op that is not supported is expanded until its parts are; one that is
 * supported is lowered as usual, whatever its parts.
 */
export function legalize(source: GraphData, { supportedOps, kernelDispatch, kernelOverrides }: Legality): GraphData {
  const overrides = new Map(
    Object.entries(kernelOverrides).flatMap(([name, policy]) => opsCalled(name).map((op) => [op, policy])),
  );
  const policyOf = ({ op, origin }: OpNode): KernelDispatch =>
    overrides.get(origin ?? op) ?? overrides.get(op) ?? kernelDispatch;
  let graph = source;
  if (supportedOps) {
    const supported = new Set([...STRUCTURAL, ...supportedOps.flatMap(opsCalled)]);
    graph = expandAll(rewrite(graph), (node) => {
      const { expand, common } = opNamed(node.op);
      if (supported.has(node.op)) return policyOf(node) === "force_common" ? common : undefined;
      return expand ?? (policyOf(node) === "force_native" ? undefined : common);
    });
    const left = graph.nodes.filter((node): node is OpNode => node.op !== "leaf" && !supported.has(node.op));
    const from = (origin?: OpName): string => (origin ? ` (from ${origin})` : "");
    const names = [...new Set(left.map(({ op, origin }) => op + from(origin)))];
    if (names.length > 0)
      throw new PlanrunError("graph_invalid", `these ops are not supported, and are not expanded: ${names.join(", ")}`);
  }
  return expandAll(graph, (node) => {
    const { expand, lower, common } = opNamed(node.op);
    if (policyOf(node) === "force_common") return expand ?? common;
    return expand && lower ? (...args) => lower(...args) ?? expand(...args) : expand;
  });
}
