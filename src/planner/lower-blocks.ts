import type {
  AttentionBlock,
  Block,
  HeadBlock,
  HirModule,
  MlpBlock,
  Norm,
  Projection,
  Weight,
} from "../graph/blocks.js";
import { GraphBuilder, type Tensor } from "../graph/builder.js";
import { type Format, roundUp } from "../graph/format.js";
import type { GraphData } from "../graph/node.js";
import { DRAW_FIELDS, SETTING_FIELDS } from "../graph/ops/sequence.js";

export interface LoweringOptions {
  readonly contextTokens: number;
  /** Sequences whose state is kept at once. */
  readonly sequences: number;
  /** The most rows of one sequence in one step, which a window's ring must have room for. */
  readonly maxRows: number;
  readonly kvFormat: "f32" | "f16";
  /** Activations that become outputs too, with one row for each token. */
  readonly inspect?: readonly string[];
  /** How a weight is stored on the device. Default: as the checkpoint has it. */
  readonly weightFormat?: (weight: Weight) => Format;
}

/**
 * Turns blocks into one step of the model, over two symbolic dims:
 * - `rows`: tokens going in. Inputs `tokens`, `slots` and `positions` say what each is and where it belongs.
 * - `outputs`: rows whose next token is wanted, perhaps none. Inputs `output_rows`, `draws` and `settings`.
 * The outputs are `next_tokens` and `logits`.
 */
class Lowering {
  readonly graph = new GraphBuilder();
  readonly #options: LoweringOptions;
  readonly #shared = new Map<string, Tensor>();
  readonly #tokens = this.graph.input("tokens", ["rows"], "i32");
  readonly #slots = this.graph.input("slots", ["rows"], "i32");
  readonly #positions = this.graph.input("positions", ["rows"], "i32");

  constructor(options: LoweringOptions) {
    this.#options = options;
  }

  lower(block: Block, hidden: Tensor): Tensor {
    const { graph } = this;
    graph.block = block.name;
    switch (block.kind) {
      case "embedding": {
        const embedded = graph.apply("gather", [this.#weight(block.tokens), this.#tokens]);
        return block.positions
          ? graph.add(embedded, graph.apply("gather", [this.#weight(block.positions), this.#positions]))
          : embedded;
      }
      case "attention":
        return graph.add(hidden, this.#attention(block, this.#norm(block.norm, hidden)));
      case "mlp":
        return graph.add(hidden, this.#mlp(block, this.#norm(block.norm, hidden)));
      case "head": {
        const wanted = graph.apply("gather", [hidden, graph.input("output_rows", ["outputs"], "i32")]);
        return this.#project(block.projection, this.#norm(block.norm, wanted));
      }
    }
  }

  /** The head's norm of every row. The head itself norms only the rows whose logits are wanted. */
  finalNorm({ norm }: HeadBlock, hidden: Tensor): Tensor {
    this.graph.block = FINAL_NORM;
    return this.#norm(norm, hidden);
  }

  sample(logits: Tensor): Tensor {
    const { graph } = this;
    const { sequences, contextTokens } = this.#options;
    graph.block = "sampler";
    const history = this.#remember(
      "history",
      [sequences, contextTokens, 1],
      "i32",
      graph.reshape(this.#tokens, ["rows", 1]),
    );
    const draws = graph.input("draws", ["outputs", DRAW_FIELDS.length], "i32");
    return graph.apply("sample", [logits, history, draws, graph.input("settings", ["outputs", SETTING_FIELDS.length])]);
  }

  #attention(block: AttentionBlock, x: Tensor): Tensor {
    const { graph } = this;
    const { contextTokens, sequences, maxRows, kvFormat } = this.#options;
    const { heads: kvHeads, headSize, window } = block.state;
    const split = (projection: Projection, heads: number): Tensor =>
      graph.reshape(this.#project(projection, x), ["rows", heads, headSize]);
    // A step writes all its rows before any of them attends, so its last must not overwrite what its first still sees.
    const capacity = Math.min(contextTokens, (window ?? contextTokens) + maxRows);
    const shape = [sequences, capacity, kvHeads, kvFormat === "f16" ? roundUp(headSize, 2) : headSize];

    const queries = this.#rotate(block, split(block.query, block.heads));
    const keys = this.#remember(`${block.name}.keys`, shape, kvFormat, this.#rotate(block, split(block.key, kvHeads)));
    const values = this.#remember(`${block.name}.values`, shape, kvFormat, split(block.value, kvHeads));
    const attrs = { scale: block.scale, ...(window === undefined ? {} : { window }) };
    const mixed = graph.apply("attention", [queries, keys, values, this.#slots, this.#positions], attrs);
    return this.#project(block.output, graph.reshape(mixed, ["rows", block.heads * headSize]));
  }

  #rotate({ ropeFrequencies: frequencies }: AttentionBlock, x: Tensor): Tensor {
    if (!frequencies) return x;
    const { graph } = this;
    const table = this.#once(`rope ${frequencies}`, () =>
      graph.leaf(
        { kind: "table", name: `${graph.block}.rope`, recipe: { kind: "rope", frequencies } },
        [this.#options.contextTokens, 2 * frequencies.length],
        "f32",
      ),
    );
    return graph.apply("rope", [x, graph.apply("gather", [table, this.#positions])]);
  }

  #mlp({ activation, gate, up, down }: MlpBlock, x: Tensor): Tensor {
    const activated = this.graph.apply(activation, [this.#project(gate ?? up, x)]);
    return this.#project(down, gate ? this.graph.mul(activated, this.#project(up, x)) : activated);
  }

  #remember(name: string, shape: number[], format: Format, values: Tensor): Tensor {
    const state = this.graph.leaf({ kind: "state", name }, shape, format);
    return this.graph.apply("cache_write", [state, values, this.#slots, this.#positions]);
  }

  #norm({ kind, epsilon, weight, bias }: Norm, x: Tensor): Tensor {
    return this.graph.apply(kind, [x, this.#weight(weight), ...(bias ? [this.#weight(bias)] : [])], { epsilon });
  }

  #project({ weight, bias }: Projection, x: Tensor): Tensor {
    const product = this.graph.apply("linear", [x, this.#weight(weight)]);
    return bias ? this.graph.add(product, this.#weight(bias)) : product;
  }

  #weight(weight: Weight): Tensor {
    const format = this.#options.weightFormat?.(weight) ?? weight.format;
    return this.#once(`param ${weight.name}`, () => this.graph.param(weight.name, weight.shape, format));
  }

  #once(key: string, create: () => Tensor): Tensor {
    const tensor = this.#shared.get(key) ?? create();
    this.#shared.set(key, tensor);
    return tensor;
  }

  /** What the first block is given, which an embedding ignores. */
  get start(): Tensor {
    return this.#tokens;
  }
}

const FINAL_NORM = "final_norm";

/** The names of the hidden state after a block: the block's own, and its layer's if it is that layer's last. */
function namesAfter(blocks: readonly Block[], index: number): string[] {
  const { kind, name, layer } = blocks[index];
  if (kind === "head") return [];
  return layer === undefined || blocks[index + 1]?.layer === layer ? [name] : [name, `layers.${layer}`];
}

/** What a plan's `inspect` may list. */
export function activationNames({ blocks }: HirModule): string[] {
  return [...blocks.flatMap((_, index) => namesAfter(blocks, index)), FINAL_NORM];
}

export function lowerBlocks({ blocks }: HirModule, options: LoweringOptions): GraphData {
  const lowering = new Lowering(options);
  const wanted = new Set(options.inspect);
  const logits = blocks.reduce((hidden, block, index) => {
    if (block.kind === "head" && wanted.has(FINAL_NORM))
      lowering.graph.output(FINAL_NORM, lowering.finalNorm(block, hidden));
    const result = lowering.lower(block, hidden);
    for (const name of namesAfter(blocks, index)) if (wanted.has(name)) lowering.graph.output(name, result);
    return result;
  }, lowering.start);
  lowering.graph.output("next_tokens", lowering.sample(logits));
  lowering.graph.output("logits", logits);
  return lowering.graph.toJSON();
}
