import type { Norm, Projection, Weight } from "../../graph/blocks.js";
import { GraphBuilder, type Tensor } from "../../graph/builder.js";
import { elementCount } from "../../graph/dim.js";
import type { Format } from "../../graph/format.js";

export interface LoweringOptions {
  readonly contextTokens: number;
  /** Sequences whose state is kept at once. */
  readonly sequences: number;
  /** The most rows of one sequence in one step, which a window's ring must have room for. */
  readonly maxRows: number;
  readonly kvFormat: "f32" | "f16" | "q8";
  /** Activations that become outputs too, with one row for each token. */
  readonly inspect?: readonly string[];
  /** How a weight is stored on the device. Default: as the checkpoint has it. */
  readonly weightFormat?: (weight: Weight) => Format;
}

/** One step of a model under construction: its graph, and the parts that blocks are built of. */
export class StepGraph {
  readonly graph = new GraphBuilder();
  readonly options: LoweringOptions;
  readonly tokens = this.graph.input("tokens", ["rows"], "i32");
  readonly slots = this.graph.input("slots", ["rows"], "i32");
  readonly positions = this.graph.input("positions", ["rows"], "i32");
  readonly #shared = new Map<string, Tensor>();

  constructor(options: LoweringOptions) {
    this.options = options;
  }

  /** A state with this shape for each sequence. */
  state(name: string, shape: readonly number[], format: Format = "f32"): Tensor {
    return this.graph.leaf({ kind: "state", name }, [this.options.sequences, ...shape], format);
  }

  /** A state by position, with this step's rows in it. */
  remember(name: string, shape: readonly number[], format: Format, values: Tensor): Tensor {
    return this.graph.apply("cache_write", [this.state(name, shape, format), values, this.slots, this.positions]);
  }

  norm(norm: Norm | undefined, x: Tensor): Tensor {
    if (!norm) return x;
    const { kind, epsilon, weight, bias, zeroCentred } = norm;
    const gain = zeroCentred ? this.graph.add(this.weight(weight), 1) : this.weight(weight);
    return this.graph.apply(kind, [x, gain, ...(bias ? [this.weight(bias)] : [])], { epsilon });
  }

  project({ weight, bias }: Projection, x: Tensor): Tensor {
    const product = this.graph.apply("linear", [x, this.weight(weight)]);
    return bias ? this.graph.add(product, this.weight(bias)) : product;
  }

  /** A stack of experts becomes one matrix. */
  weight(weight: Weight): Tensor {
    const { name, shape } = weight;
    const flat = shape.length > 2 ? [elementCount(shape.slice(0, -1)), ...shape.slice(-1)] : shape;
    return this.once(`param ${name}`, () =>
      this.graph.param(name, flat, this.options.weightFormat?.(weight) ?? weight.format),
    );
  }

  once(key: string, create: () => Tensor): Tensor {
    const tensor = this.#shared.get(key) ?? create();
    this.#shared.set(key, tensor);
    return tensor;
  }
}
