// Times the compiler on graphs of two sizes, the second ten times the first, and prints medians and their ratio.
import { CompilePipeline, Graph } from "../dist/bin/library.js";
import { median } from "../dist/engine/measure.js";
import { llamaGraph } from "../examples/llama-graph.mjs";

const ROUNDS = 7;
const config = {
  vocab_size: 512,
  hidden_size: 96,
  intermediate_size: 192,
  num_attention_heads: 3,
  num_key_value_heads: 1,
  max_position_embeddings: 128,
  rope_theta: 10_000,
  rms_norm_eps: 1e-5,
};
const llama = (layers) => llamaGraph({ ...config, num_hidden_layers: layers });

/** No two layers have one shape, so no kernel is described once for several; and every value stays live to the end. */
function irregular(layers) {
  const g = new Graph();
  let x = g.input("x", ["batch", 8]);
  for (let layer = 0; layer < layers; layer++) {
    x = g.softmax(g.gelu(g.matmul(x, g.param(`w${layer}`, [x.shape[1], 9 + layer]))));
    g.output(`y${layer}`, x);
  }
  return g;
}

const pipeline = new CompilePipeline("webgpu");
const forward = (graph) => pipeline.compileGraph(graph);
const training = (graph) =>
  pipeline.compileTraining(graph, undefined, { optimizer: { kind: "adamw", learningRate: 1 } }).step;
const CASES = [
  ["Llama", llama, 20, forward],
  ["Llama, training step", llama, 4, training],
  ["Irregular layers", irregular, 200, forward],
];

function milliseconds(compile, graph) {
  const started = performance.now();
  pipeline.specializeLir(compile(graph), { dims: { batch: 2, sequence: 16 } });
  return performance.now() - started;
}

console.log("| Graph | Layers | ms | Layers | ms | Ratio |\n|---|--:|--:|--:|--:|--:|");
for (const [name, build, layers, compile] of CASES) {
  const graphs = [build(layers), build(10 * layers)];
  const rounds = Array.from({ length: ROUNDS + 1 }, () => graphs.map((graph) => milliseconds(compile, graph))).slice(1);
  const [small, large] = [0, 1].map((column) => median(rounds.map((round) => round[column])));
  console.log(
    `| ${name} | ${layers} | ${small.toFixed(0)} | ${10 * layers} | ${large.toFixed(0)} | ${(large / small).toFixed(1)} |`,
  );
}
