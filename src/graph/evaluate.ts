import { elementCount } from "./dim.js";
import { Indexing } from "./indexing.js";
import { Interpreter } from "./interpreter.js";
import type { OpNode } from "./node.js";
import { opNamed } from "./ops/index.js";
import type { TensorType } from "./ops/op.js";
import { ScalarBuilder } from "./scalar.js";

export type Values = readonly number[];

/** Computes a small value on the host by the op's own body, so that folding cannot disagree with it. */
export function evaluate(
  { op, attrs, shape: written }: OpNode,
  inputs: readonly TensorType[],
  data: readonly Values[],
): Values | undefined {
  const shape = written as number[];
  const inputShapes = inputs.map((input) => input.shape as number[]);
  const [count, width] = [elementCount(shape), inputShapes[0]?.at(-1) ?? 1];
  if (op === "linear") {
    const [[x, weight], [rows]] = [data, inputShapes[1]];
    const dot = (row: number, column: number): number =>
      x.slice(row * width, (row + 1) * width).reduce((sum, value, at) => sum + value * weight[column * width + at], 0);
    return Array.from({ length: count }, (_, at) => Math.fround(dot(Math.floor(at / rows), at % rows)));
  }
  const { body } = opNamed(op);
  if (!body) return undefined;
  const scalars = new ScalarBuilder();
  const indexing = new Indexing(scalars);
  const at = indexing.variable("row", count);
  const value = body(
    {
      scalars,
      indexing,
      at,
      shape,
      inputShapes,
      read: (operand, flat) => scalars.emit({ op: "load", operand }, inputs[operand].dtype, [flat]),
      reduce: (kind, of) =>
        scalars.emit({ op: "reduce", kind }, "f32", [
          of(indexing.flatten([at, indexing.variable("column", width)], [0, width])),
        ]),
    },
    attrs,
  );
  const { code, idOf } = scalars.finish([value]);
  const item = new Interpreter(
    code,
    data.map((values) => (index) => values[index] ?? 0),
  );
  const [reduceRow, compute] = [item.reducer(width), item.evaluator([idOf(value)])];
  return Array.from({ length: count }, (_, row) => {
    item.row = row;
    reduceRow();
    compute();
    return item.values[idOf(value)];
  });
}
