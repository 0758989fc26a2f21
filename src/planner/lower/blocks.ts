import { type Block, kindOf } from "../../graph/blocks/index.js";
import type { HirModule, Predictor } from "../../graph/blocks/model.js";
import { StepGraph, type StepOptions } from "../../graph/blocks/step-graph.js";
import type { Tensor } from "../../graph/builder.js";
import type { GraphData } from "../../graph/node.js";
import { DRAW_FIELDS, SETTING_FIELDS } from "../../graph/ops/sequence.js";
import { type Transformation, transformedFormat } from "../transformation.js";

export interface LoweringOptions extends StepOptions {
  /** Activations that become outputs too, with one row for each token. */
  readonly inspect?: readonly string[];
  /** As a plan's `weight_transformation`. Default: as the checkpoint has them. */
  readonly weightFormat?: Transformation;
}

function startStep({ shard }: HirModule, options: LoweringOptions): StepGraph {
  return new StepGraph(options, (weight) => transformedFormat(options.weightFormat, weight), shard);
}

function lowerBlock(step: StepGraph, block: Block, hidden: Tensor): Tensor {
  const kind = kindOf(block);
  step.enter(block.name, kind.state?.(block));
  return kind.lower(step, block, hidden);
}

/** All the logits, on the one rank that gets them. `part` is what the last block gave. */
function logitsOf({ graph, shard }: StepGraph, last: Block, part: Tensor, size: number): Tensor | undefined {
  const { kind, peers } = last;
  if (kind !== "head" || !peers) return kind === "head" ? part : undefined;
  const [to, isFirst] = [[peers[0]], shard?.rank === peers[0]];
  const attrs = isFirst
    ? ({ from: peers, combine: "join", shape: ["outputs", size] } as const)
    : { from: [], shape: [1] };
  const whole = graph.apply("exchange", [part], { to, ...attrs });
  return isFirst ? whole : undefined;
}

/** What the first block takes: the tokens, or the hidden state of the pipeline's stage before. */
function entering({ graph, shard, tokens }: StepGraph, first: Block): Tensor {
  if (first.kind === "embedding" || shard?.previous === undefined) return tokens;
  graph.block = "pipeline";
  return graph.apply("exchange", [tokens], {
    to: [],
    from: [shard.previous],
    shape: ["rows", first.norm.weight.shape[0]],
  });
}

/** The state that holds the tokens of each sequence, for the repetition penalty. */
export const HISTORY = "history";

function sample(step: StepGraph, logits: Tensor, name = HISTORY): void {
  const { graph } = step;
  graph.block = "sampler";
  const { sequences, contextTokens } = step.options;
  const earlier = graph.leaf({ kind: "state", name }, [sequences, contextTokens, 1], "i32");
  const history = step.write(earlier, graph.reshape(step.tokens, ["rows", 1]));
  const draws = graph.input("draws", ["outputs", DRAW_FIELDS.length], "i32");
  const settings = graph.input("settings", ["outputs", SETTING_FIELDS.length]);
  graph.output("next_tokens", graph.apply("sample", [logits, history, draws, settings]));
  graph.output("logits", logits);
}

function score(step: StepGraph, logits: Tensor): void {
  const { graph } = step;
  graph.block = "scorer";
  const best = graph.apply("reduce", [step.finite(logits)], { kind: "max" });
  const total = graph.apply("reduce", [graph.apply("exp", [graph.sub(logits, best)])], { kind: "sum" });
  const own = graph.apply("pick", [logits, graph.input("targets", ["outputs"], "i32")]);
  graph.output("log_probabilities", graph.sub(graph.sub(own, best), graph.apply("log", [total])));
}

const FINAL_NORM = "final_norm";

/** Each row's final hidden state: an output of a model that has a predictor, and an input and an output of that. */
export const HIDDEN = "predictor:hidden";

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

/**
 * Turns blocks into one step of the model, over two symbolic dims:
 * - `rows`: tokens going in. Inputs `tokens`, `slots` and `positions` say what each is and where it belongs, `row_table`
 *   which keys it attends to, `pages` where a KV pool holds it, and for LongRoPE, `lengths` how long its sequence is.
 * - `outputs`: rows whose next token is wanted, perhaps none. Inputs `output_rows`, `draws` and `settings`.
 * The outputs are `next_tokens` and `logits`. A model that scores takes `targets`, and gives `log_probabilities`.
 */
export function lowerBlocks(model: HirModule, options: LoweringOptions): GraphData {
  const { blocks, scoring, predictor, shard, vocabularySize } = model;
  const step = startStep(model, options);
  const { graph } = step;
  const reports = shard?.reports ?? true;
  const wanted = new Set(scoring || !reports ? [] : options.inspect);
  const last = blocks.reduce(
    (hidden, block, index) => {
      if (block.kind === "head" && reports && (wanted.has(FINAL_NORM) || predictor)) {
        // The head itself norms only the rows whose logits are wanted.
        graph.block = FINAL_NORM;
        const normed = step.norm(block.norm, hidden);
        if (wanted.has(FINAL_NORM)) graph.output(FINAL_NORM, normed);
        if (predictor) graph.output(HIDDEN, normed);
      }
      const result = lowerBlock(step, block, hidden);
      for (const name of namesAfter(blocks, index)) if (wanted.has(name)) graph.output(name, result);
      return result;
    },
    entering(step, blocks[0]),
  );
  if (shard?.next !== undefined) {
    graph.block = "pipeline";
    graph.apply("exchange", [last], { to: [shard.next], from: [], shape: [1] });
  }
  const logits = logitsOf(step, blocks[blocks.length - 1], last, vocabularySize);
  if (logits) (scoring ? score : sample)(step, logits);
  return graph.toJSON();
}

/** One step of a model's predictor, whose `tokens` are those that follow the positions of its hidden states. */
export function lowerPredictor(model: HirModule, predictor: Predictor, options: LoweringOptions): GraphData {
  const { blocks, shard, vocabularySize } = model;
  const step = startStep(model, options);
  const { graph } = step;
  const embedded = lowerBlock(step, predictor.embedding ?? blocks[0], step.tokens);
  graph.block = "predictor.join";
  const rows = [
    step.norm(predictor.tokenNorm, embedded),
    step.norm(predictor.hiddenNorm, graph.input(HIDDEN, embedded.shape)),
  ];
  const hidden = predictor.blocks.reduce(
    (x, block) => lowerBlock(step, block, x),
    step.project(predictor.join, graph.concat(rows, 1)),
  );
  graph.block = "predictor.norm";
  if (shard?.reports ?? true) graph.output(HIDDEN, step.norm(predictor.norm, hidden));
  const head = { ...blocks[blocks.length - 1], norm: predictor.norm };
  const logits = head.kind === "head" && logitsOf(step, head, lowerBlock(step, head, hidden), vocabularySize);
  if (logits) sample(step, logits, "predictor.history");
  return graph.toJSON();
}
