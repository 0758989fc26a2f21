import type { GraphBuilder, Tensor } from "../graph/builder.js";
import { isConcrete } from "../graph/dim.js";
import { type Format, storedBytes } from "../graph/format.js";
import type { RewriteRule } from "./rewrite.js";

interface Part {
  readonly tensor: Tensor;
  readonly firstRow: number;
}

const MAX_ELEMENTS = 2 ** 31 - 1;

/** The size of the fewest equal parts that fit. A multiple of four rows keeps every upload word-aligned. */
function rowsPerPart(format: Format, rows: number, columns: number, regionBytes: number): number | undefined {
  const fits = (count: number): boolean =>
    storedBytes({ format, rows: count, columns }) <= regionBytes && count * columns <= MAX_ELEMENTS;
  if (fits(rows) || !fits(4)) return undefined;
  for (let parts = Math.max(2, Math.ceil(storedBytes({ format, rows, columns }) / regionBytes)); ; parts++) {
    const count = 4 * Math.ceil(rows / parts / 4);
    if (fits(count)) return count;
  }
}

function gatherParts(graph: GraphBuilder, parts: readonly Part[], indices: Tensor): Tensor {
  if (parts.length === 1) return graph.apply("gather", [parts[0].tensor, graph.sub(indices, parts[0].firstRow)]);
  const half = Math.ceil(parts.length / 2);
  const isLow = graph.apply(
    "less",
    graph.operands(graph.reshape(indices, [...indices.shape, 1]), parts[half].firstRow),
  );
  return graph.apply("where", [
    isLow,
    gatherParts(graph, parts.slice(0, half), indices),
    gatherParts(graph, parts.slice(half), indices),
  ]);
}

/** Cuts each matrix that no region can hold into ranges of rows, and rewrites its readers to use those. */
export function splitLargeMatrices(regionBytes: number): RewriteRule {
  const partsOf = new Map<Tensor, Part[]>();
  return (graph, node, inputs) => {
    if (node.op === "linear" && partsOf.has(inputs[1])) {
      const products = (partsOf.get(inputs[1]) as Part[]).map(({ tensor }) =>
        graph.apply("linear", [inputs[0], tensor]),
      );
      return graph.concat(products, node.shape.length - 1);
    }
    if (node.op === "gather" && partsOf.has(inputs[0]))
      return gatherParts(graph, partsOf.get(inputs[0]) as Part[], inputs[1]);
    if (node.op !== "leaf" || node.shape.length !== 2 || !isConcrete(node.shape)) return undefined;

    const {
      leaf,
      format,
      shape: [rows, columns],
    } = node;
    if (leaf.kind !== "param" && leaf.kind !== "table") return undefined;
    const count = rowsPerPart(format, rows as number, columns as number, regionBytes);
    if (count === undefined) return undefined;
    const parts = Array.from({ length: Math.ceil((rows as number) / count) }, (_, index) => {
      const firstRow = index * count;
      return {
        firstRow,
        tensor: graph.leaf({ ...leaf, firstRow }, [Math.min(count, (rows as number) - firstRow), columns], format),
      };
    });
    // For any other reader. It is dead code where there is none.
    const whole = graph.concat(
      parts.map(({ tensor }) => tensor),
      0,
    );
    partsOf.set(whole, parts);
    return whole;
  };
}
