import { z } from "zod/v3";
import type { Activation, HirModule } from "../../graph/blocks.js";
import type { Json } from "../json.js";
import type { WeightCatalog } from "../weights.js";

export interface Family {
  readonly modelType: string;
  /** The class names in config.json's `architectures` that this family runs. */
  readonly architectures: readonly string[];
  /** Checks the config, before any weights file is opened. The result builds the blocks from the tensor headers. */
  configure(config: Json): (weights: WeightCatalog) => HirModule;
}

/** A size in a config, with the value that transformers gives it when it is absent. */
export const size = (fallback: number) =>
  z
    .number()
    .int()
    .min(1)
    .max(2 ** 30)
    .default(fallback);
export const optionalSize = size(1).removeDefault().optional();

const ACTIVATIONS = {
  silu: "silu",
  swish: "silu",
  relu: "relu",
  gelu: "gelu",
  gelu_new: "gelu_tanh",
  gelu_fast: "gelu_tanh",
  gelu_pytorch_tanh: "gelu_tanh",
} as const satisfies Record<string, Activation>;

type ActivationName = keyof typeof ACTIVATIONS;

export const activation = (fallback: ActivationName) =>
  z
    .enum(Object.keys(ACTIVATIONS) as [ActivationName])
    .default(fallback)
    .transform((name): Activation => ACTIVATIONS[name]);
