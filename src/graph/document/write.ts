import { invariant } from "../../host/errors.js";
import type { GraphData, LeafNode, OpNode } from "../node.js";
import { type IfAttrs, inputCount, type WhileAttrs } from "../ops/control.js";
import { DOCUMENT_OPS, type DocumentNode, type DocumentScope, GRAPH_VERSION, type GraphDocument } from "./schema.js";

const WRITTEN_NAMES = new Map([...DOCUMENT_OPS].map(([written, { op }]) => [op, written]));

class Writer {
  readonly #taken: ReadonlySet<string>;
  #count = 0;

  constructor(taken: ReadonlySet<string>) {
    this.#taken = taken;
  }

  /** `operands` are the names of the graph's inputs, unless it is the outermost. */
  scope({ nodes, outputs }: GraphData, operands?: readonly string[]): Required<DocumentScope> {
    const written: DocumentNode[] = [];
    const names: string[][] = [];
    const given = operands?.values();
    for (const node of nodes) {
      if (node.op === "result") {
        names.push([names[node.inputs[0]][(node.attrs as { index: number }).index]]);
      } else if (node.op === "leaf" && node.leaf.kind !== "table") {
        names.push([given?.next().value ?? node.leaf.name]);
      } else {
        const own =
          node.op === "leaf"
            ? this.#constant(node)
            : this.#op(
                node,
                node.inputs.map((id) => names[id][0]),
              );
        written.push(node.block ? { ...own, block: node.block } : own);
        names.push([own.name].flat());
      }
    }
    return { nodes: written, results: outputs.map(({ node }) => names[node][0]) };
  }

  #fresh(): string {
    while (this.#taken.has(`t${this.#count}`)) this.#count++;
    return `t${this.#count++}`;
  }

  #constant({ leaf, shape, dtype }: LeafNode): DocumentNode {
    invariant(leaf.kind === "table" && leaf.recipe.kind === "values", `${leaf.name} has no form in a document`);
    return { name: this.#fresh(), op: "constant", value: leaf.recipe.values, shape, dtype };
  }

  #op({ op, attrs }: OpNode, inputs: string[]): DocumentNode {
    const fresh = (each: readonly unknown[]): string[] => each.map(() => this.#fresh());
    if (op === "if") {
      const [first, second] = (attrs as IfAttrs).branches;
      const cut = 1 + inputCount(first);
      const branches = {
        if_true: this.scope(first, inputs.slice(1, cut)),
        if_false: this.scope(second, inputs.slice(cut)),
      };
      return { name: fresh(first.outputs), op, inputs: inputs.slice(0, 1), ...branches };
    }
    if (op === "while") {
      const { body, maxIterations: max_iterations } = attrs as WhileAttrs;
      const state = fresh(body.outputs.slice(1));
      const {
        nodes,
        results: [condition, ...results],
      } = this.scope(body, [...state, ...inputs.slice(state.length)]);
      return {
        name: fresh(state),
        op,
        inputs: inputs.slice(0, state.length),
        max_iterations,
        body: { state, nodes, condition, results },
      };
    }
    const written = WRITTEN_NAMES.get(op);
    invariant(written, `${op} has no form in a document`);
    const keys = Object.entries(attrs).filter(([, value]) => value !== undefined);
    const snake = keys.map(([key, value]) => [key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`), value]);
    return { name: this.#fresh(), op: written, ...(inputs.length > 0 ? { inputs } : {}), ...Object.fromEntries(snake) };
  }
}

export function writeDocument(graph: GraphData): GraphDocument {
  const leaves = graph.nodes.filter((node) => node.op === "leaf");
  const declared = (kind: string) =>
    Object.fromEntries(
      leaves
        .filter(({ leaf }) => leaf.kind === kind)
        .map(({ leaf, shape, dtype }) => [leaf.name, { shape: shape as number[], dtype }]),
    );
  const { nodes, results } = new Writer(new Set(leaves.map(({ leaf }) => leaf.name))).scope(graph);
  const outputs = Object.fromEntries(graph.outputs.map(({ name }, index) => [name, results[index]]));
  return structuredClone({
    graph_version: GRAPH_VERSION,
    inputs: declared("input"),
    params: declared("param"),
    nodes,
    outputs,
  });
}
