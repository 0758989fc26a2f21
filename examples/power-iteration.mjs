// A custom graph: a matrix's greatest eigenvalue, by a loop that stops when the vector does.
//
//   node examples/power-iteration.mjs
import { Graph, GraphDevices } from "planrun";

const g = new Graph();
const matrix = g.input("matrix", ["n", "n"]);
const length = (x) => g.sqrt(g.sum(g.mul(x, x)));
const start = g.broadcast(g.rsqrt(g.size("n")), ["n"]);

const [vector, , steps] = g.while(
  [start, g.constant(1), g.constant(0, [], "i32")],
  ([, change]) => g.less(1e-5, change),
  ([x, , count]) => {
    const product = g.linear(x, matrix);
    const next = g.div(product, length(product));
    return [next, length(g.sub(next, x)), g.add(count, 1)];
  },
  { maxIterations: 30 },
);
g.output("eigenvalue", length(g.linear(vector, matrix)));
g.output("steps", steps);

// A graph is data: this one has been to JSON and back.
const devices = await GraphDevices.create(Graph.fromJSON(JSON.stringify(g)));
const outputs = await devices.run("cpu", { matrix: { shape: [2, 2], data: new Float32Array([3, 1, 1, 1]) } });
console.log(`eigenvalue ${outputs.eigenvalue.data[0].toFixed(4)}, after ${outputs.steps.data[0]} steps`);
await devices.dispose();
