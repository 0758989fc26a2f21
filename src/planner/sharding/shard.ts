import type { AttentionBlock, Block, DeltaBlock, HirModule, Projection, Weight } from "../../graph/blocks.js";
import { isPacked } from "../../graph/format.js";
import { type Span, spanned } from "../../graph/param.js";
import { type Transformation, transformedFormat } from "../transformation.js";
import { type Cuts, cutWeights, type HeadShare, type Heads, scaled, shareHeads } from "./cuts.js";
import { type Coordinates, coordinatesOf, deal, rankAt, SplitError, type Topology } from "./ranks.js";

/** Kernels take a float row eight values at a time. */
const FLOAT_UNIT = 8;

/** One rank's part of each block. Ranks are numbered within their replica. */
class Sharding {
  readonly at: Coordinates;
  readonly #topology: Topology;
  readonly #transformation: Transformation;

  constructor(topology: Topology, rank: number, transformation: Transformation) {
    this.#topology = topology;
    this.at = { ...coordinatesOf(topology, rank), data: 0 };
    this.#transformation = transformation;
  }

  rank(changes: Partial<Coordinates> = {}): number {
    return rankAt(this.#topology, { ...this.at, ...changes });
  }

  cut(block: Block): Block {
    const { tensor, expert } = this.#topology;
    if (block.kind === "experts" && tensor * expert > 1) {
      const { router, ...rest } = block;
      const [experts] = router.shape;
      if (experts < expert) throw new SplitError("expert", expert, `${block.name} has ${experts} experts`);
      const own = deal(experts, expert)[this.at.expert];
      const cuts = { ...this.#widthCuts(block, block.down), experts: { of: experts, spans: [own] } };
      const first = this.rank({ tensor: 0, expert: 0 });
      const peers = Array.from({ length: tensor * expert }, (_, index) => first + index);
      return { ...cutWeights(rest, cuts), router, firstExpert: own[0], peers };
    }
    if (tensor === 1 || block.kind === "experts") return block;
    const peers = Array.from({ length: tensor }, (_, index) => this.rank({ tensor: index }));
    return { ...this.#cutByTensor(block), peers };
  }

  #cutByTensor(block: Exclude<Block, { kind: "experts" }>): Block {
    switch (block.kind) {
      case "embedding": {
        const cuts = this.#vocabularyCuts(block.tokens);
        return { ...cutWeights(block, cuts), firstToken: cuts.vocabulary?.spans[0][0] };
      }
      case "head":
        return cutWeights(block, this.#vocabularyCuts(block.projection.weight));
      case "mlp":
        return cutWeights({ ...block, down: this.#summed(block.down) }, this.#widthCuts(block, block.down.weight));
      case "attention":
        return this.#cutAttention(block);
      case "delta":
        return this.#cutDelta(block);
    }
  }

  #cutAttention(block: AttentionBlock): Block {
    const { heads, state } = block;
    const own = this.#share(block, {
      groups: state.heads,
      perGroup: heads / state.heads,
      tiled: false,
      size: state.headSize,
    });
    const cuts = { heads: { of: heads, spans: own.heads }, kv_heads: { of: state.heads, spans: [own.groups] } };
    return {
      ...cutWeights({ ...block, output: this.#summed(block.output) }, cuts),
      heads: spanned(own.heads),
      state: { ...state, heads: spanned([own.groups]) },
    };
  }

  #cutDelta(block: DeltaBlock): Block {
    const { keyHeads, tiled, state } = block;
    const { heads, keySize, valueSize } = state;
    const own = this.#share(block, { groups: keyHeads, perGroup: heads / keyHeads, tiled, size: valueSize });
    const keys = keyHeads * keySize;
    const spans = [
      ...[0, keys].flatMap((offset) => scaled([own.groups], keySize, offset)),
      ...scaled(own.heads, valueSize, 2 * keys),
    ];
    const cuts = { heads: { of: heads, spans: own.heads }, channels: { of: block.convolution.shape[0], spans } };
    return {
      ...cutWeights({ ...block, output: this.#summed(block.output) }, cuts),
      keyHeads: spanned([own.groups]),
      state: { ...state, heads: spanned(own.heads) },
    };
  }

  /** A sum over ranks must have the bias once. */
  #summed(projection: Projection): Projection {
    return this.at.tensor === 0 ? projection : { weight: projection.weight };
  }

  #blockOf(weight: Weight): number {
    const format = transformedFormat(this.#transformation, weight);
    return isPacked(format) ? format.groupSize : 1;
  }

  #share({ name, output }: AttentionBlock | DeltaBlock, heads: Omit<Heads, "block">): HeadShare {
    const block = this.#blockOf(output.weight);
    const shares = shareHeads({ ...heads, block }, this.#topology.tensor);
    const count = heads.groups * heads.perGroup;
    const packing = count >= this.#topology.tensor ? ` of ${heads.size} values, quantized in blocks of ${block}` : "";
    return shares?.[this.at.tensor] ?? this.#refuse(`${name} has ${count} query heads${packing}`);
  }

  #widthCuts({ name }: Block, down: Weight): Cuts {
    const [width, block] = [down.shape[down.shape.length - 1], this.#blockOf(down)];
    const unit = block === 1 && width >= FLOAT_UNIT * this.#topology.tensor ? FLOAT_UNIT : block;
    const reason = `${name} is ${width} wide${block > 1 ? `, quantized in blocks of ${block}` : ""}`;
    return { mlp: { of: width, spans: [this.#span(width, unit, reason)] } };
  }

  #vocabularyCuts({ shape: [size] }: Weight): Cuts {
    return { vocabulary: { of: size, spans: [this.#span(size, 1, `the vocabulary has ${size} tokens`)] } };
  }

  #span(size: number, unit: number, reason: string): Span {
    const spans = deal(size, this.#topology.tensor, unit);
    return spans.every(([start, end]) => start < end) ? spans[this.at.tensor] : this.#refuse(reason);
  }

  #refuse(reason: string): never {
    throw new SplitError("tensor", this.#topology.tensor, reason);
  }
}

/**
 * The part of a model that one rank holds, for any family: weights are cut by their axes, and blocks by their layers.
 * It throws a `SplitError` if the model does not allow the topology. Data ranks get equal parts.
 */
export function shardModel(
  model: HirModule,
  topology: Topology,
  rank: number,
  transformation: Transformation,
): HirModule {
  const { predictor, drafter, ...whole } = model;
  const sharding = new Sharding(topology, rank, transformation);
  const { pipeline: stage, tensor, expert } = sharding.at;
  const layers = [...new Set(model.blocks.flatMap(({ layer }) => layer ?? []))];
  if (layers.length < topology.pipeline && topology.pipeline > 1)
    throw new SplitError("pipeline", topology.pipeline, `the model has ${layers.length} layers`);
  if (topology.expert > 1 && !model.blocks.some(({ kind }) => kind === "experts"))
    throw new SplitError("expert", topology.expert, "the model has no routed experts");

  const held = layers.slice(...deal(layers.length, topology.pipeline)[stage]);
  const isLast = stage === topology.pipeline - 1;
  // The ranks of an expert axis all end with the same hidden state, so one of them is enough for the head.
  const holds = ({ kind, layer }: Block): boolean =>
    kind === "embedding" ? stage === 0 : kind === "head" ? isLast && expert === 0 : held.includes(layer as number);
  const cut = (block: Block): Block => sharding.cut(block);
  return {
    ...whole,
    blocks: model.blocks.filter(holds).map(cut),
    ...(predictor &&
      isLast && { predictor: { ...predictor, embedding: cut(model.blocks[0]), blocks: predictor.blocks.map(cut) } }),
    ...(drafter && sharding.rank() === 0 && { drafter }),
    shard: {
      rank: sharding.rank(),
      reports: tensor === 0 && expert === 0,
      ...(stage > 0 && { previous: sharding.rank({ pipeline: stage - 1 }) }),
      ...(!isLast && { next: sharding.rank({ pipeline: stage + 1 }) }),
    },
  };
}
