import { PlanrunError } from "../host/errors.js";
import { canonicalDim, formatShape, isConcrete, type Shape } from "./dim.js";
import { type DType, dtypeOf, type Format } from "./format.js";
import { type GraphData, inferType, type Leaf, type Node } from "./node.js";
import type { AttrsOf, OpName } from "./ops/index.js";
import type { TensorType } from "./ops/op.js";

/** A value in one graph. */
export interface Tensor extends TensorType {
  readonly id: number;
}

/** A number stands for a constant of the other operand's type. */
type Operand = Tensor | number;

type AttrsArgument<Name extends OpName> =
  object extends AttrsOf<Name> ? [attrs?: AttrsOf<Name>] : [attrs: AttrsOf<Name>];

function refuse(message: string): never {
  throw new PlanrunError("graph_invalid", message);
}

/** Builds a tensor graph, for passes and behind the public `Graph`. Every node is checked as it is added. */
export class GraphBuilder {
  readonly #nodes: Node[] = [];
  readonly #tensors: Tensor[] = [];
  readonly #outputs: { name: string; node: number }[] = [];
  readonly #leafNames = new Set<string>();
  /** The block that new nodes belong to. */
  block: string | undefined;
  /** The composite op that new nodes come from. */
  origin: OpName | undefined;

  input(name: string, shape: Shape, dtype: DType = "f32"): Tensor {
    return this.leaf({ kind: "input", name }, shape, dtype);
  }

  param(name: string, shape: readonly number[], format: Format = "f32"): Tensor {
    return this.leaf({ kind: "param", name }, shape, format);
  }

  leaf(leaf: Leaf, written: Shape, format: Format): Tensor {
    const shape = written.map(canonicalDim);
    const key = JSON.stringify([leaf.name, "firstRow" in leaf ? leaf.firstRow : null, "transposed" in leaf]);
    if (this.#leafNames.has(key)) refuse(`the name "${leaf.name}" is used twice`);
    if (leaf.kind !== "input" && !isConcrete(shape)) {
      refuse(`the ${leaf.kind} "${leaf.name}" has shape ${formatShape(shape)}, but only inputs may have symbolic dims`);
    }
    this.#leafNames.add(key);
    return this.#append({ op: "leaf", leaf, format, inputs: [], dtype: dtypeOf(format), shape, block: this.block });
  }

  output(name: string, value: Tensor): void {
    if (this.#outputs.some((output) => output.name === name)) refuse(`the output "${name}" is named twice`);
    this.#outputs.push({ name, node: this.#idOf(value) });
  }

  apply<Name extends OpName>(op: Name, inputs: readonly Tensor[], ...[attrs]: AttrsArgument<Name>): Tensor {
    return this.applyUntyped(op, inputs, attrs ?? {});
  }

  applyUntyped(op: OpName, inputs: readonly Tensor[], attrs: object): Tensor {
    const ids = inputs.map((input) => this.#idOf(input));
    return this.#append({
      op,
      attrs,
      inputs: ids,
      ...inferType(this.#nodes.length, op, inputs, attrs),
      block: this.block,
      origin: this.origin,
    });
  }

  add(left: Operand, right: Operand): Tensor {
    return this.apply("add", this.operands(left, right));
  }
  sub(left: Operand, right: Operand): Tensor {
    return this.apply("sub", this.operands(left, right));
  }
  mul(left: Operand, right: Operand): Tensor {
    return this.apply("mul", this.operands(left, right));
  }
  div(left: Operand, right: Operand): Tensor {
    return this.apply("div", this.operands(left, right));
  }

  reshape(x: Tensor, shape: Shape): Tensor {
    return this.apply("reshape", [x], { shape });
  }

  concat(parts: readonly Tensor[], axis: number): Tensor {
    if (parts.length === 0) refuse("concat needs at least one tensor");
    if (parts.length === 1) return parts[0];
    const half = Math.ceil(parts.length / 2);
    return this.apply("concat", [this.concat(parts.slice(0, half), axis), this.concat(parts.slice(half), axis)], {
      axis,
    });
  }

  operands(...values: Operand[]): Tensor[] {
    const dtype = values.find((value) => typeof value !== "number")?.dtype ?? "f32";
    return values.map((value) => (typeof value === "number" ? this.apply("constant", [], { value, dtype }) : value));
  }

  toJSON(): GraphData {
    return { nodes: [...this.#nodes], outputs: [...this.#outputs] };
  }

  #idOf(tensor: Tensor): number {
    if (this.#tensors[tensor?.id] !== tensor || !tensor) refuse("an operand is not a tensor of this graph");
    return tensor.id;
  }

  #append(node: Node): Tensor {
    const tensor = { id: this.#nodes.push(node) - 1, dtype: node.dtype, shape: node.shape };
    this.#tensors.push(tensor);
    return tensor;
  }
}
