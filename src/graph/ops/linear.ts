import { demand, demandDtypes, type NoAttrs, type Op } from "./op.js";

/** x [..., depth] times the transpose of weight [width, depth], so that both run along memory. */
const linear: Op<NoAttrs> = {
  kernel: "linear",
  infer(inputs) {
    demandDtypes(inputs, "f32", "f32");
    const [x, weight] = inputs;
    demand(x.shape.length > 0 && weight.shape.length === 2, "it takes rows and a matrix");
    demand(x.shape.at(-1) === weight.shape[1], `the depths ${x.shape.at(-1)} and ${weight.shape[1]} differ`);
    return { dtype: "f32", shape: x.shape.with(-1, weight.shape[0]) };
  },
  mixedAxis: ([x]) => x.shape.length - 1,
};

export const linearOps = { linear };
