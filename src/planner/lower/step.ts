import type { Shard } from "../../graph/blocks.js";
import type { Tensor } from "../../graph/builder.js";
import type { Format } from "../../graph/format.js";
import { ROW_FIELDS } from "../../graph/ops/attention.js";
import { type Transformation, transformedFormat } from "../transformation.js";
import { ModelGraph } from "./parts.js";

export interface LoweringOptions {
  readonly contextTokens: number;
  /** Sequences whose state is kept at once. */
  readonly sequences: number;
  /** The most rows of one sequence in one step, which a window's ring must have room for. */
  readonly maxRows: number;
  /** The most tokens that can be taken back, even from a window or a recurrent state. */
  readonly rollback?: number;
  readonly kvFormat: "f32" | "f16" | "q8";
  /** Activations that become outputs too, with one row for each token. */
  readonly inspect?: readonly string[];
  /** As a plan's `weight_transformation`. Default: as the checkpoint has them. */
  readonly weightFormat?: Transformation;
  /** Experts are read from the banks of a cache. */
  readonly cachesExperts?: boolean;
}

/** One step of a model under construction, over rows that each have a slot and a position. */
export class StepGraph extends ModelGraph {
  readonly options: LoweringOptions;
  readonly shard: Shard | undefined;
  readonly tokens = this.graph.input("tokens", ["rows"], "i32");
  readonly slots = this.graph.input("slots", ["rows"], "i32");
  readonly positions = this.graph.input("positions", ["rows"], "i32");
  readonly rowTable = this.graph.input("row_table", ["rows", ROW_FIELDS.length], "i32");

  constructor(options: LoweringOptions, shard?: Shard) {
    super((weight) => transformedFormat(options.weightFormat, weight));
    this.options = options;
    this.shard = shard;
  }

  /** A state with this shape for each sequence, or for each of its versions. */
  state(name: string, shape: readonly number[], format: Format = "f32", versions = 1): Tensor {
    return this.graph.leaf({ kind: "state", name }, [this.options.sequences * versions, ...shape], format);
  }

  /** A state by position, with this step's rows in it. */
  remember(name: string, shape: readonly number[], format: Format, values: Tensor): Tensor {
    return this.graph.apply("cache_write", [this.state(name, shape, format), values, this.slots, this.positions]);
  }
}
