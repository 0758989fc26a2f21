import { type Dim, elementCount, type Shape, sameShape } from "../dim.js";
import type { DType } from "../format.js";
import type { Primitive, Scalar, ScalarBuilder } from "../scalar.js";
import { type Access, type BodyContext, demand, type NoAttrs, type Op, type TensorType } from "./op.js";

export function broadcastShapes(shapes: readonly Shape[]): Shape {
  const rank = Math.max(...shapes.map((shape) => shape.length));
  return Array.from({ length: rank }, (_, axis): Dim => {
    const sizes = new Set(shapes.map((shape) => shape[shape.length - rank + axis] ?? 1).filter((size) => size !== 1));
    demand(sizes.size <= 1, `sizes ${[...sizes].join(" and ")} do not broadcast`);
    return [...sizes][0] ?? 1;
  });
}

function readBroadcast({ indexing, at, shape, inputShapes, read }: BodyContext, input: number): Scalar {
  const own = inputShapes[input];
  if (elementCount(own) === elementCount(shape)) return read(input, at);
  const coordinates = indexing.coordinates(at, shape).slice(shape.length - own.length);
  return read(
    input,
    indexing.flatten(
      coordinates.map((value, axis) => (own[axis] === 1 ? indexing.sum([]) : value)),
      own,
    ),
  );
}

function broadcastAccess(input: number, inputs: readonly TensorType[], { shape }: TensorType): Access {
  const own = inputs[input].shape;
  if (elementCount(own) === elementCount(shape)) return { kind: "same" };
  return sameShape(own, [...shape.slice(0, -1), 1])
    ? { kind: "per_row", width: shape[shape.length - 1] }
    : { kind: "any" };
}

function elementwise<Attrs = NoAttrs>(
  resultType: (dtypes: DType[], attrs: Attrs) => DType,
  compute: (scalars: ScalarBuilder, values: Scalar[], attrs: Attrs) => Scalar,
): Op<Attrs> {
  return {
    infer: (inputs, attrs) => ({
      dtype: resultType(
        inputs.map(({ dtype }) => dtype),
        attrs,
      ),
      shape: broadcastShapes(inputs.map(({ shape }) => shape)),
    }),
    access: broadcastAccess,
    body: (context, attrs) =>
      compute(
        context.scalars,
        context.inputShapes.map((_, input) => readBroadcast(context, input)),
        attrs,
      ),
  };
}

function numeric(dtypes: DType[]): DType {
  demand(dtypes[0] !== "bool" && dtypes.every((dtype) => dtype === dtypes[0]), "it takes all f32 or all i32");
  return dtypes[0];
}

function float([dtype]: DType[]): DType {
  demand(dtype === "f32", "it takes f32");
  return dtype;
}

const arithmetic = (op: Primitive) => elementwise(numeric, (scalars, values) => scalars.apply(op, ...values));
const floatFunction = (compute: (scalars: ScalarBuilder, x: Scalar) => Scalar) =>
  elementwise(float, (scalars, [x]) => compute(scalars, x));
const floatPrimitive = (op: Primitive) => floatFunction((scalars, x) => scalars.apply(op, x));
const comparison = (op: "less" | "equal") =>
  elementwise(
    (dtypes) => numeric(dtypes) && "bool",
    (scalars, [a, b]) => scalars.compare(op, a, b),
  );

/** The exponent is capped, because what follows an overflow is undefined in WGSL. */
function sigmoid(scalars: ScalarBuilder, x: Scalar): Scalar {
  return scalars.div(1, scalars.add(1, scalars.apply("exp", scalars.apply("min", scalars.apply("neg", x), 87))));
}

/** Abramowitz and Stegun 7.1.26: within 1.5e-7. */
function erf(scalars: ScalarBuilder, x: Scalar): Scalar {
  const t = scalars.div(1, scalars.add(1, scalars.mul(0.3275911, scalars.apply("abs", x))));
  const series = [-1.453152027, 1.421413741, -0.284496736, 0.254829592].reduce(
    (sum, coefficient) => scalars.mul(scalars.add(sum, coefficient), t),
    scalars.mul(1.061405429, t),
  );
  const tail = scalars.mul(series, scalars.apply("exp", scalars.apply("neg", scalars.mul(x, x))));
  return scalars.select(scalars.compare("less", x, 0), scalars.sub(tail, 1), scalars.sub(1, tail));
}

const constant: Op<{ value: number; dtype: DType }> = {
  infer(_, { value, dtype }) {
    const fits =
      dtype === "f32" ? Number.isFinite(Math.fround(value)) : value === (dtype === "i32" ? value | 0 : value & 1);
    demand(fits, `${value} is not a finite ${dtype}`);
    return { dtype, shape: [] };
  },
  body: ({ scalars }, { value, dtype }) => scalars.constant(value, dtype),
};

export const elementwiseOps = {
  constant,
  add: arithmetic("add"),
  sub: arithmetic("sub"),
  mul: arithmetic("mul"),
  div: arithmetic("div"),
  minimum: arithmetic("min"),
  maximum: arithmetic("max"),
  neg: arithmetic("neg"),
  abs: arithmetic("abs"),
  exp: floatPrimitive("exp"),
  log: floatPrimitive("log"),
  sqrt: floatPrimitive("sqrt"),
  rsqrt: floatPrimitive("rsqrt"),
  tanh: floatPrimitive("tanh"),
  sigmoid: floatFunction(sigmoid),
  relu: floatFunction((scalars, x) => scalars.apply("max", x, 0)),
  silu: floatFunction((scalars, x) => scalars.mul(x, sigmoid(scalars, x))),
  gelu: floatFunction((scalars, x) =>
    scalars.mul(scalars.mul(x, 0.5), scalars.add(1, erf(scalars, scalars.mul(x, Math.SQRT1_2)))),
  ),
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  gelu_tanh: floatFunction((scalars, x) => {
    const cubic = scalars.mul(x, scalars.add(1, scalars.mul(0.044715, scalars.mul(x, x))));
    return scalars.mul(x, sigmoid(scalars, scalars.mul(cubic, 2 * Math.sqrt(2 / Math.PI))));
  }),
  softplus: floatFunction((scalars, x) => {
    const tail = scalars.apply("exp", scalars.apply("neg", scalars.apply("abs", x)));
    return scalars.add(scalars.apply("max", x, 0), scalars.apply("log", scalars.add(1, tail)));
  }),
  less: comparison("less"),
  equal: comparison("equal"),
  where: elementwise(
    ([condition, ifTrue, ifFalse]) => {
      demand(condition === "bool" && ifTrue === ifFalse, "it takes a bool and two values of one type");
      return ifTrue;
    },
    (scalars, [condition, ifTrue, ifFalse]) => scalars.select(condition, ifTrue, ifFalse),
  ),
  cast: elementwise<{ dtype: DType }>(
    (_, { dtype }) => dtype,
    (scalars, [x], { dtype }) => scalars.cast(x, dtype),
  ),
};
