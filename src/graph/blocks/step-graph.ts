import { invariant } from "../../host/errors.js";
import type { Tensor } from "../builder.js";
import type { Format } from "../format.js";
import { ROW_FIELDS } from "../ops/attention.js";
import { type Bounds, type KvFormat, layoutOf, type StateDeclaration } from "../state/declaration.js";
import { ModelGraph } from "./model-graph.js";
import type { Shard, Weight } from "./parts.js";

export interface StepOptions extends Bounds {
  /** Sequences whose state is kept at once. */
  readonly sequences: number;
  readonly kvFormat: KvFormat;
  /** Experts are read from the buffers of an expert cache. */
  readonly cachesExperts?: boolean;
}

/** By name within the block. */
export type BlockState = Readonly<Record<string, StateDeclaration>>;

/** One step of a model under construction. Each row is a token, with its sequence's slot and its position there. */
export class StepGraph extends ModelGraph {
  readonly options: StepOptions;
  readonly shard: Shard | undefined;
  readonly tokens = this.graph.input("tokens", ["rows"], "i32");
  readonly slots = this.graph.input("slots", ["rows"], "i32");
  readonly positions = this.graph.input("positions", ["rows"], "i32");
  readonly rowTable = this.graph.input("row_table", ["rows", ROW_FIELDS.length], "i32");
  #declared: BlockState = {};

  constructor(options: StepOptions, formatOf: (weight: Weight) => Format, shard?: Shard) {
    super(formatOf);
    this.options = options;
    this.shard = shard;
  }

  /** Starts a block, which may then ask for the state that it declared. */
  enter(block: string, state: BlockState = {}): void {
    this.graph.block = block;
    this.#declared = state;
  }

  /** A state of the current block, for all sequences. */
  state(name: string): Tensor {
    const { graph, options } = this;
    invariant(Object.hasOwn(this.#declared, name), `${graph.block} declares no state ${name}`);
    const { versions, shape, format } = layoutOf(this.#declared[name], options, options.kvFormat);
    return graph.leaf(
      { kind: "state", name: `${graph.block}.${name}` },
      [options.sequences * versions, ...shape],
      format,
    );
  }

  /** Writes this step's rows to a KV cache of the current block, and gives the cache. */
  cached(name: string, heads: Tensor): Tensor {
    const { kvFormat } = this.options;
    // Each format stores a NaN for a value that is out of its range.
    const stored =
      kvFormat === "q8" ? this.graph.apply("pack_bytes", [heads]) : kvFormat === "f32" ? this.finite(heads) : heads;
    return this.write(this.state(name), stored);
  }

  /** Stores each row at its slot and position. */
  write(state: Tensor, values: Tensor): Tensor {
    return this.graph.apply("cache_write", [state, values, this.slots, this.positions]);
  }
}
