import type { Tensor } from "../../../graph/builder.js";
import { type Dim, elementCount, formatShape, multiplyDims } from "../../../graph/dim.js";
import { broadcastShapes } from "../../../graph/ops/elementwise.js";
import { decided, divideDims, isNumber } from "../folding.js";
import { invalid, range } from "../scope.js";
import { literalTensor, type OnnxTensor } from "../tensors.js";
import { any, type Call, type Operators } from "./operator.js";

function sizesOf(dims: readonly Dim[] | undefined): readonly Dim[] {
  return dims?.every((dim) => !isNumber(dim) || (dim >= 0 && dim < 2 ** 31))
    ? dims
    : invalid(`${formatShape(dims ?? [])} is not a shape`);
}

function axesOf({ scope }: Call, given: readonly number[], rank: number): number[] {
  const axes = given.map((axis) => scope.axis(axis, rank));
  return new Set(axes).size === axes.length ? axes : invalid("an axis is named twice");
}

function reshape(call: Call): Tensor {
  const [x] = call.inputs;
  const written = call.dims("shape", 1) ?? invalid("it needs a shape");
  const shape = written.map((dim, axis) =>
    dim === 0 && !call.number("allowzero", 0) ? (x.shape[axis] ?? invalid(`there is no axis ${axis} to copy`)) : dim,
  );
  const rest = sizesOf(shape.includes(-1) ? shape.toSpliced(shape.indexOf(-1), 1) : shape);
  const inferred = shape.includes(-1) ? divideDims(elementCount(x.shape), elementCount(rest)) : 0;
  if (isNumber(inferred) && !Number.isInteger(inferred))
    invalid(`${formatShape(x.shape)} cannot become ${formatShape(shape)}`);
  return call.graph.reshape(
    x,
    shape.map((dim) => (dim === -1 ? inferred : dim)),
  );
}

function constant({ scope, node }: Call): Tensor {
  const [[name, value] = invalid("it has no value")] = node.attributes;
  const numbers = [value].flat() as number[];
  const tensor =
    name === "value"
      ? (value as OnnxTensor)
      : literalTensor(numbers, name.endsWith("s") ? [numbers.length] : [], name.includes("float") ? "FLOAT" : "INT64");
  return tensor?.type ? scope.tensor({ ...tensor, name: node.outputs[0] }) : invalid("its value is no tensor");
}

function sequence({ scope, graph, inputs: [start, limit, delta] }: Call): Tensor {
  const [[from], [to], [step]] = [start, limit, delta].map((input) => scope.folder.valuesOf(input));
  const [first, end, by] = from === 0 && step === 1 && !isNumber(to) ? [] : decided([from, to, step]);
  const length = by === undefined ? to : sizesOf([Math.max(0, Math.ceil((end - first) / by))])[0];
  return graph.add(graph.mul(scope.cast(scope.places(length), start.dtype), delta), start);
}

export const SHAPES: Operators = {
  Constant: {
    inputs: [0, 0],
    attributes: any("value", "value_float", "value_floats", "value_int", "value_ints"),
    build: constant,
  },
  ConstantOfShape: {
    inputs: [1, 1],
    attributes: any("value"),
    build(call) {
      const { scope, graph, node } = call;
      const value = node.attributes.get("value") as OnnxTensor | undefined;
      return graph.broadcast(
        graph.reshape(value?.type ? scope.tensor(value) : scope.float(0), []),
        sizesOf(call.dims("", 0)),
      );
    },
  },
  // Its attribute concerns only 16-bit floats.
  Range: { inputs: [3, 3], attributes: any("stash_type"), build: sequence },
  Shape: {
    inputs: [1, 1],
    attributes: any("start", "end"),
    build(call) {
      const { scope, graph, inputs } = call;
      const dims = inputs[0].shape.slice(call.number("start", 0), call.number("end", inputs[0].shape.length));
      if (dims.every(isNumber)) return graph.constant(dims, [dims.length], "i32");
      return graph.concat(
        dims.map((dim) => graph.reshape(scope.size(dim), [1])),
        0,
      );
    },
  },
  Reshape: { inputs: [1, 2], attributes: any("shape", "allowzero"), build: reshape },
  Flatten: {
    inputs: [1, 1],
    attributes: any("axis"),
    build(call) {
      const [x] = call.inputs;
      const axis = call.number("axis", 1) === x.shape.length ? x.shape.length : call.axis(1);
      return call.graph.reshape(
        x,
        [x.shape.slice(0, axis), x.shape.slice(axis)].map((part) => elementCount(part)),
      );
    },
  },
  Squeeze: {
    inputs: [1, 2],
    attributes: any("axes"),
    build(call) {
      const [x] = call.inputs;
      const axes = axesOf(
        call,
        call.numbers("axes", 1) ?? decided(x.shape).flatMap((size, axis) => (size === 1 ? axis : [])),
        x.shape.length,
      );
      return call.graph.reshape(
        x,
        x.shape.filter((_, axis) => !axes.includes(axis)),
      );
    },
  },
  Unsqueeze: {
    inputs: [1, 2],
    attributes: any("axes"),
    build(call) {
      const [x] = call.inputs;
      const given = call.numbers("axes", 1) ?? invalid("it needs axes");
      const axes = axesOf(call, given, x.shape.length + given.length).sort((a, b) => a - b);
      return call.graph.reshape(
        x,
        axes.reduce((shape, axis) => shape.toSpliced(axis, 0, 1), x.shape),
      );
    },
  },
  Transpose: {
    inputs: [1, 1],
    attributes: any("perm"),
    build: (call) =>
      call.graph.transpose(call.inputs[0], call.numbers("perm") ?? range(call.inputs[0].shape.length).reverse()),
  },
  Expand: {
    inputs: [2, 2],
    build: (call) =>
      call.graph.broadcast(call.inputs[0], broadcastShapes([call.inputs[0].shape, sizesOf(call.dims("", 1))])),
  },
  Tile: {
    inputs: [2, 2],
    build(call) {
      const {
        graph,
        inputs: [x],
      } = call;
      const repeats = sizesOf(call.dims("", 1));
      if (repeats.length !== x.shape.length) invalid("it needs a count for each axis");
      const spread = graph.broadcast(
        graph.reshape(
          x,
          x.shape.flatMap((size) => [1, size]),
        ),
        x.shape.flatMap((size, axis) => [repeats[axis], size]),
      );
      return graph.reshape(
        spread,
        x.shape.map((size, axis) => multiplyDims(size, repeats[axis])),
      );
    },
  },
  Concat: {
    inputs: [1, Number.POSITIVE_INFINITY],
    attributes: any("axis"),
    build: (call) => call.graph.concat(call.inputs, call.axis()),
  },
};
