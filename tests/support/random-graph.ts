import { GraphBuilder } from "../../src/graph/builder.js";
import { bindShape, elementCount } from "../../src/graph/dim.js";
import { seededRandom } from "./numbers.js";

/** A random graph over the symbolic dim "rows", with data for it. Values stay near 1, so that errors can be compared. */
export function randomGraph(seed, size) {
  const random = seededRandom(seed);
  const graph = new GraphBuilder();
  const dims = { rows: random.integer(1, 5) };
  const [inputs, params] = [{}, {}];
  const fresh = (shape) => {
    const name = `t${Object.keys(inputs).length + Object.keys(params).length}`;
    const isParam = shape.every((dim) => typeof dim === "number") && random.next() < 0.7;
    (isParam ? params : inputs)[name] = random.floats(elementCount(bindShape(shape, dims)));
    return isParam ? graph.param(name, shape) : graph.input(name, shape);
  };
  const values = [fresh(["rows", random.pick([4, 6, 8, 12])])];
  const recent = () => values[Math.max(0, values.length - 1 - Math.floor(random.next() ** 3 * values.length))];
  const like = (x) => random.pick(values.filter(({ shape }) => String(shape) === String(x.shape)));
  const last = (x) => x.shape.at(-1);
  const linear = (x, width) => graph.mul(graph.apply("linear", [x, fresh([width, last(x)])]), 0.5);

  const steps = [
    (x) => graph.apply(random.pick(["tanh", "relu", "silu", "neg", "sigmoid", "gelu"]), [x]),
    (x) => graph.apply(random.pick(["add", "mul", "sub", "maximum"]), [x, like(x)]),
    (x) => graph.add(x, fresh(x.shape.map((dim) => (random.next() < 0.5 ? 1 : dim)).slice(random.integer(0, 1)))),
    (x) => graph.apply("where", [graph.apply("less", graph.operands(fresh(x.shape), 0)), x, like(x)]),
    (x) => graph.sub(x, graph.apply("reduce", [like(x)], { kind: random.pick(["mean", "max"]) })),
    (x) => graph.apply("reduce", [x], { kind: "mean" }),
    (x) => graph.apply("rms_norm", [x, fresh([last(x)])], { epsilon: 0.5 }),
    (x) => graph.apply("softmax", [x]),
    (x) => linear(x, random.pick([1, 3, 4, 6, 12])),
    (x) => graph.mul(linear(x, 6), linear(x, 6)),
    (x) => graph.add(x, linear(x, last(x))),
    (x) => graph.reshape(x, ["rows", elementCount(x.shape.slice(1))]),
    (x) =>
      x.shape.length === 2 && last(x) % 2 === 0
        ? graph.reshape(
            x,
            random.pick([
              ["rows", 2, last(x) / 2],
              ["rows", last(x) / 2, 2],
            ]),
          )
        : x,
    (x) => (x.shape.length === 3 ? graph.apply("transpose", [x], { order: [0, 2, 1] }) : x),
    (x) => (x.shape.length === 3 && last(x) % 2 === 0 ? graph.apply("rope", [x, fresh(["rows", last(x)])]) : x),
    (x) => graph.apply("slice", [x], { axis: 1, start: Math.floor(x.shape[1] / 3), length: Math.ceil(x.shape[1] / 2) }),
    (x) => (x.shape[1] < 20 ? graph.concat([x, like(x)], 1) : x),
  ];
  while (values.length <= size) values.push(random.pick(steps)(recent()));
  for (const [index, value] of values.entries())
    if (index === size || random.next() < 0.15) graph.output(`y${index}`, value);
  return { graph, inputs, params, dims, last: values[size] };
}

/** The same graph, built again with numbers for its dims. */
export function concrete(source, dims) {
  const { nodes, outputs } = source.toJSON();
  const graph = new GraphBuilder();
  const values = [];
  for (const { op, leaf, shape, format, inputs, attrs } of nodes) {
    const operands = inputs.map((input) => values[input]);
    const bound = attrs?.shape ? { shape: bindShape(attrs.shape, dims) } : attrs;
    values.push(op === "leaf" ? graph.leaf(leaf, bindShape(shape, dims), format) : graph.apply(op, operands, bound));
  }
  for (const { name, node } of outputs) graph.output(name, values[node]);
  return graph;
}
