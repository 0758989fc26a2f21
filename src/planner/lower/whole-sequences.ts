import type { AttentionBlock, Block, ExpertsBlock, HirModule, Norm, Projection } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import { isPacked } from "../../graph/format.js";
import type { GraphData } from "../../graph/node.js";
import { MASKED } from "../../graph/ops/attention.js";
import { PlanrunError } from "../../host/errors.js";
import { lowerEmbedding, lowerHead } from "./ends.js";
import { lowerMlp } from "./feed-forward.js";
import { ModelGraph } from "./parts.js";

const ROWS = "batch*sequence";

/** A model over whole sequences, with no state, so that every op of it has a gradient. */
class SequencesGraph extends ModelGraph {
  readonly tokens = this.graph.reshape(this.graph.input("tokens", ["batch", "sequence"], "i32"), [ROWS]);
  readonly positions: Tensor;
  readonly #contextTokens: number;

  constructor(contextTokens: number) {
    super(({ format }) => (isPacked(format) ? format : "f32"));
    const { graph } = this;
    this.#contextTokens = contextTokens;
    // Slicing refuses a sequence beyond the context, where a lookup would read the nearest row.
    const places = graph.slice(graph.apply("arange", [], { length: contextTokens }), 0, 0, "sequence");
    this.positions = graph.reshape(graph.broadcast(places, ["batch", "sequence"]), [ROWS]);
  }

  lower(block: Block, hidden: Tensor): Tensor {
    this.graph.block = block.name;
    if (block.kind === "embedding") return lowerEmbedding(this, block, this.tokens, this.positions);
    if (block.kind === "head") return lowerHead(this, block, hidden);
    if (block.kind === "delta")
      throw new PlanrunError("model_unsupported", `${block.name} is recurrent, and has no gradient`);
    const x = this.norm(block.norm, hidden);
    const change =
      block.kind === "mlp"
        ? lowerMlp(this, block, x)
        : block.kind === "experts"
          ? this.#experts(block, x)
          : this.#attention(block, x);
    return this.graph.add(hidden, this.norm(block.postNorm, change));
  }

  #attention(block: AttentionBlock, x: Tensor): Tensor {
    const { graph } = this;
    const {
      rotary,
      gate,
      scale,
      state: { heads: kvHeads, headSize, window },
    } = block;
    const rotated = (heads: Tensor): Tensor => {
      if (!rotary) return heads;
      const { frequencies, amplitude, adjacent, long } = rotary;
      if (long && long.after < this.#contextTokens)
        throw new PlanrunError(
          "model_unsupported",
          `LongRoPE is trained with a context of at most ${long.after} tokens`,
          { hint: "set limits.context_tokens" },
        );
      const table = graph.table(
        { kind: "rope", frequencies, amplitude },
        [this.#contextTokens, 2 * frequencies.values.length],
        "f32",
      );
      return graph.apply("rope", [heads, graph.apply("gather", [table, this.positions])], { adjacent });
    };
    const split = (projection: Projection, heads: number, norm?: Norm): Tensor =>
      this.norm(norm, graph.reshape(this.project(projection, x), [ROWS, heads, headSize]));
    const swapped = (heads: Tensor): Tensor => graph.transpose(heads, [0, 2, 1, 3]);
    const operands = [
      rotated(split(block.query, block.heads, block.queryNorm)),
      rotated(split(block.key, kvHeads, block.keyNorm)),
      split(block.value, kvHeads),
    ].map((heads) => swapped(graph.reshape(heads, ["batch", "sequence", ...heads.shape.slice(1)])));
    const attended = graph.apply("dot_attention", operands, { scale, causal: true, window });
    const mixed = graph.reshape(swapped(attended), [ROWS, block.heads * headSize]);
    return this.project(block.output, gate ? graph.mul(mixed, graph.apply("sigmoid", [this.project(gate, x)])) : mixed);
  }

  /** Every expert runs on every row, and those that were not chosen get no share. */
  #experts({ router, active, renormalize, activation, gate, up, down }: ExpertsBlock, x: Tensor): Tensor {
    const { graph } = this;
    const [experts, hidden, width] = down.shape;
    const scores = this.project({ weight: router }, x);
    const [own, others] = [2, 1].map((axis) =>
      graph.unsqueeze(graph.stored(graph.apply("stop_gradient", [scores])), axis),
    );
    const numbers = graph.apply("arange", [], { length: experts });
    const winsTie = graph.where(graph.less(numbers, graph.unsqueeze(numbers, 1)), 1, 0);
    const beats = graph.where(graph.equal(own, others), winsTie, graph.where(graph.less(own, others), 1, 0));
    const isChosen = graph.less(graph.apply("sum", [beats], { axes: [2] }), active);
    const shares = graph.where(
      isChosen,
      graph.apply("softmax", [renormalize ? graph.where(isChosen, scores, MASKED) : scores]),
      0,
    );
    const inner = graph.mul(
      graph.apply(activation, [this.project({ weight: gate }, x)]),
      this.project({ weight: up }, x),
    );
    const shared = graph.mul(graph.reshape(inner, [ROWS, experts, width]), graph.unsqueeze(shares, 2));
    const joined = graph.transpose(graph.reshape(this.weight(down), [experts, hidden, width]), [1, 0, 2]);
    return graph.apply("linear", [
      graph.reshape(shared, [ROWS, experts * width]),
      graph.reshape(joined, [hidden, experts * width]),
    ]);
  }
}

/** From `tokens` and `targets` [batch, sequence] to `loss` and `logits`. */
export function lowerWholeSequences({ blocks, vocabularySize }: HirModule, contextTokens: number): GraphData {
  const model = new SequencesGraph(contextTokens);
  const { graph } = model;
  const targets = graph.input("targets", ["batch", "sequence"], "i32");
  const rows = blocks.reduce((hidden, block) => model.lower(block, hidden), model.tokens);
  const logits = graph.reshape(rows, ["batch", "sequence", vocabularySize]);
  graph.block = "loss";
  graph.output("loss", graph.apply("cross_entropy", [logits, targets]));
  graph.output("logits", logits);
  return graph.toJSON();
}
