import { addDims, canonicalDim, elementCount, formatShape, type Shape, sameShape } from "../dim.js";
import { demand, type NoAttrs, type Op } from "./op.js";

function demandAxis(axis: number, shape: Shape): void {
  demand(Number.isInteger(axis) && axis >= 0 && axis < shape.length, `it has no axis ${axis}`);
}

const reshape: Op<{ shape: Shape }> = {
  view: true,
  infer([x], attrs) {
    const shape = attrs.shape.map(canonicalDim);
    const [before, after] = [elementCount(x.shape), elementCount(shape)];
    const undecided = typeof before === "string" || typeof after === "string";
    demand(before === after || undecided, `${formatShape(shape)} holds ${after} elements, not ${before}`);
    return { dtype: x.dtype, shape };
  },
  access: () => ({ kind: "same" }),
  body: ({ at, read }) => read(0, at),
};

const transpose: Op<{ order: readonly number[] }> = {
  infer([x], { order }) {
    const isPermutation = order.length === x.shape.length && x.shape.every((_, axis) => order.includes(axis));
    demand(isPermutation, `${formatShape(order)} is not an order of its axes`);
    return { dtype: x.dtype, shape: order.map((axis) => x.shape[axis]) };
  },
  body({ indexing, at, shape, inputShapes: [source], read }, { order }) {
    const coordinates = indexing.coordinates(at, shape);
    return read(
      0,
      indexing.flatten(
        source.map((_, axis) => coordinates[order.indexOf(axis)]),
        source,
      ),
    );
  },
};

const slice: Op<{ axis: number; start: number; length: number }> = {
  infer([x], { axis, start, length }) {
    demandAxis(axis, x.shape);
    const size = x.shape[axis];
    const whole = Number.isInteger(start) && Number.isInteger(length) && start >= 0 && length >= 0;
    demand(
      whole && (typeof size === "string" || start + length <= size),
      `${length} from ${start} is not within axis ${axis}`,
    );
    return { dtype: x.dtype, shape: x.shape.with(axis, length) };
  },
  mixedAxis: (_, { axis }) => axis,
  body({ indexing, at, shape, inputShapes: [source], read }, { axis, start }) {
    const coordinates = indexing.coordinates(at, shape);
    return read(0, indexing.flatten(coordinates.with(axis, indexing.sum([[coordinates[axis], 1]], start)), source));
  },
};

/** Of two tensors. More are joined as a tree, which fusion flattens as far as the device's bindings allow. */
const concat: Op<{ axis: number }> = {
  infer([a, b], { axis }) {
    demandAxis(axis, a.shape);
    demandAxis(axis, b.shape);
    const agree = a.dtype === b.dtype && sameShape(a.shape.with(axis, 0), b.shape.with(axis, 0));
    demand(agree, `they must agree in type, and in all but axis ${axis}`);
    return { dtype: a.dtype, shape: a.shape.with(axis, addDims(a.shape[axis], b.shape[axis])) };
  },
  mixedAxis: (_, { axis }) => axis,
  body({ scalars, indexing, at, shape, inputShapes: [a, b], read }, { axis }) {
    if (a[axis] === 0 || b[axis] === 0) return read(a[axis] === 0 ? 1 : 0, at);
    const coordinates = indexing.coordinates(at, shape);
    const position = coordinates[axis];
    const first = indexing.flatten(coordinates.with(axis, indexing.clamp(position, a[axis])), a);
    const second = indexing.flatten(coordinates.with(axis, indexing.clamp(scalars.sub(position, a[axis]), b[axis])), b);
    return scalars.select(scalars.compare("less", position, a[axis]), read(0, first), read(1, second));
  },
};

/** Rows of a table. A kernel cannot raise an error, so an index outside the table reads the nearest row. */
const gather: Op<NoAttrs> = {
  infer([table, indices]) {
    demand(table.shape.length > 0 && indices.dtype === "i32", "it takes a table and i32 indices");
    demand(table.shape[0] !== 0 || elementCount(indices.shape) === 0, "the table has no rows");
    return { dtype: table.dtype, shape: [...indices.shape, ...table.shape.slice(1)] };
  },
  body({ indexing, at, inputShapes: [table], read }) {
    const width = elementCount(table.slice(1));
    const row = indexing.clamp(read(1, indexing.quotient(at, width)), table[0]);
    return read(
      0,
      indexing.sum([
        [row, width],
        [indexing.remainder(at, width), 1],
      ]),
    );
  },
};

/** One element of each row, which stays with size 1. An index outside the row reads the nearest. */
const pick: Op<NoAttrs> = {
  infer([x, indices]) {
    const fits = x.shape.length > 0 && x.shape.at(-1) !== 0 && sameShape(indices.shape, x.shape.slice(0, -1));
    demand(fits && indices.dtype === "i32", "it takes rows, and an i32 index for each");
    return { dtype: x.dtype, shape: x.shape.with(-1, 1) };
  },
  body({ indexing, at, inputShapes: [source], read }) {
    const width = source[source.length - 1];
    return read(0, indexing.flatten([at, indexing.clamp(read(1, at), width)], [0, width]));
  },
};

export const movementOps = { reshape, transpose, slice, concat, gather, pick };
