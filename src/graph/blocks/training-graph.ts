import type { Tensor } from "../builder.js";
import { isPacked } from "../format.js";
import { ModelGraph } from "./model-graph.js";

/** The rows of a training graph: every token of every sequence. */
export const ALL_TOKENS = "batch*sequence";

/** A model under construction over whole sequences. It has no state, so every op of it has a gradient. */
export class TrainingGraph extends ModelGraph {
  readonly tokens = this.graph.reshape(this.graph.input("tokens", ["batch", "sequence"], "i32"), [ALL_TOKENS]);
  readonly positions: Tensor;
  readonly contextTokens: number;

  constructor(contextTokens: number) {
    super(({ format }) => (isPacked(format) ? format : "f32"));
    const { graph } = this;
    this.contextTokens = contextTokens;
    // Slicing refuses a sequence beyond the context, where a lookup would read the nearest row.
    const places = graph.slice(graph.apply("arange", [], { length: contextTokens }), 0, 0, "sequence");
    this.positions = graph.reshape(graph.broadcast(places, ["batch", "sequence"]), [ALL_TOKENS]);
  }
}
