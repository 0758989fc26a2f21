import type { GraphBuilder, Tensor } from "../builder.js";
import { type Dim, multiplyDims, sameShape } from "../dim.js";
import { dotRows } from "./dot.js";
import { broadcastShapes } from "./elementwise.js";
import { demand, demandDtypes, demandPlaces, type Op } from "./op.js";
import { byteEntryOf } from "./sequence.js";

/** The score of a key that is not seen. It is finite, as WGSL needs, and stays so when the best is taken from it. */
export const MASKED = -1e30;

/** The softmax of the scores of the keys whose age, which is how far they lie before the query, is from 0 to below `reach`. */
function weigh(graph: GraphBuilder, scores: Tensor, ages: Tensor, reach: Tensor | number | undefined): Tensor {
  const past = graph.where(graph.less(ages, 0), MASKED, scores);
  return graph.apply("softmax", [reach === undefined ? past : graph.where(graph.less(ages, reach), past, MASKED)]);
}

export interface AttentionAttrs {
  readonly scale: number;
  /** A row sees this many positions, its own included. Absent: all up to its own. */
  readonly window?: number;
}

/**
 * Causal attention of queries [rows, heads, size] over cached keys and values, which are floats or what `pack_bytes`
 * makes. Then come slots and positions.
 */
const attention: Op<AttentionAttrs> = {
  kernel: "attention",
  infer(inputs) {
    const [queries, keys, values, slots, positions] = inputs;
    const isBytes = keys.dtype === "i32";
    demandDtypes(inputs, "f32", isBytes ? "i32" : "f32", keys.dtype, "i32", "i32");
    const [rows, heads, size] = queries.shape;
    demand(
      queries.shape.length === 3 && keys.shape.length === 4 && sameShape(keys.shape, values.shape),
      "it takes queries and two like caches",
    );
    demand(
      Number(heads) % Number(keys.shape[2]) === 0 &&
        (isBytes ? byteEntryOf(Number(size)).words === keys.shape[3] : Number(size) <= Number(keys.shape[3])),
      "the caches' heads do not match the queries'",
    );
    demandPlaces(rows, slots, positions);
    return queries;
  },
  common(graph, [queries, keys, values, slots, positions], { scale, window }) {
    const [rows, heads, size] = queries.shape as [Dim, number, number];
    const [sequences, capacity, kvHeads] = keys.shape as number[];
    const grouped = (x: Tensor): Tensor =>
      graph.reshape(graph.stored(x), [rows, kvHeads, heads / kvHeads, 1, ...x.shape.slice(-1)]);
    // Keys are taken in order from the first that a row sees, wherever the ring holds them, so that the sums do not
    // depend on its capacity. Those past the row's own read its own again: what the cache has there may be a NaN.
    const span = Math.min(window ?? capacity, capacity);
    const last = graph.reshape(positions, [rows, 1]);
    const first = graph.apply("maximum", graph.operands(graph.sub(last, span - 1), 0));
    const wanted = graph.add(first, graph.apply("arange", [], { length: span }));
    const seen = graph.apply("minimum", [wanted, last]);
    const inRing = graph.sub(seen, graph.mul(graph.div(seen, capacity), capacity));
    const entries = graph.stored(graph.add(graph.mul(graph.reshape(slots, [rows, 1]), capacity), inRing));
    const cached = (cache: Tensor, order: number[]): Tensor => {
      const floats =
        cache.dtype === "i32" ? graph.apply("unpack_bytes", [cache], { size }) : graph.slice(cache, 3, 0, size);
      const table = graph.reshape(floats, [sequences * capacity, kvHeads, size]);
      return graph.unsqueeze(graph.transpose(graph.apply("gather", [table, entries]), order), 2);
    };
    const ages = graph.reshape(graph.sub(last, wanted), [rows, 1, 1, span]);
    const scores = graph.mul(dotRows(graph, grouped(queries), cached(keys, [0, 2, 1, 3])), scale);
    const mixed = dotRows(graph, grouped(weigh(graph, scores, ages, undefined)), cached(values, [0, 2, 3, 1]));
    return graph.reshape(mixed, queries.shape);
  },
};

export interface DotAttentionAttrs {
  /** Default: 1 / sqrt(size). */
  readonly scale?: number;
  /** A query sees no later key. The last query is at the last key. */
  readonly causal?: boolean;
  /** With `causal`: a query sees this many keys, its own included. */
  readonly window?: number;
}

/** Attention with no cache, of queries [..., heads, m, size] over keys and values [..., KV heads, n, size or another].
 * A fourth input is added to the scores. */
const dot_attention: Op<DotAttentionAttrs> = {
  infer(inputs, { scale, causal, window }) {
    const [queries, keys, values, bias = []] = inputs.map(({ shape }) => shape);
    demandDtypes(inputs, "f32", "f32", "f32", ...inputs.slice(3, 4).map(() => "f32" as const));
    demand(queries.length >= 2 && keys.length === queries.length, "it takes queries and keys with the same axes");
    demand(sameShape(keys.slice(0, -1), values.slice(0, -1)), "each key needs a value");
    demand(
      sameShape(queries.slice(0, -3), keys.slice(0, -3)) && queries.at(-1) === keys.at(-1),
      "the keys do not match the queries",
    );
    demand(
      queries.at(-3) === keys.at(-3) || Number(queries.at(-3)) % Number(keys.at(-3)) === 0,
      "the KV heads must divide the heads",
    );
    demand(scale !== undefined || typeof keys.at(-1) === "number", "a symbolic size needs a scale");
    demand(
      window === undefined || (causal && Number.isInteger(window) && window > 0),
      "a window must be causal, and above 0",
    );
    const scores = queries.with(-1, keys[keys.length - 2]);
    demand(sameShape(broadcastShapes([scores, bias]), scores), "the bias does not fit the scores");
    return { dtype: "f32", shape: queries.with(-1, values[values.length - 1]) };
  },
  expand(graph, [queries, keys, values, bias], { scale, causal, window }) {
    const [[count, size], [keyCount]] = [queries.shape.slice(-2), keys.shape.slice(-2)];
    const lead = keys.shape.slice(0, -2);
    // The heads that share a key are taken as further rows, so no key is copied.
    const group =
      queries.shape.at(-3) === keys.shape.at(-3) ? 1 : Number(queries.shape.at(-3)) / Number(keys.shape.at(-3));
    const stacked = (x: Tensor): Tensor =>
      graph.reshape(x, [...lead, multiplyDims(count, group), ...x.shape.slice(-1)]);
    const products = graph.apply("matmul", [stacked(queries), graph.transpose(keys)]);
    const scaled = graph.mul(products, scale ?? Number(size) ** -0.5);
    const biased = bias ? graph.add(graph.reshape(scaled, queries.shape.with(-1, keyCount)), bias) : scaled;
    const scores = graph.reshape(biased, [...lead, group, count, keyCount]);
    const fromEnd = (length: Dim): Tensor =>
      graph.sub(graph.apply("size", [], { dim: length, dtype: "i32" }), graph.apply("arange", [], { length }));
    const weights = causal
      ? weigh(graph, scores, graph.sub(fromEnd(keyCount), graph.unsqueeze(fromEnd(count), 1)), window)
      : graph.apply("softmax", [scores]);
    const mixed = graph.apply("matmul", [stacked(weights), values]);
    return graph.reshape(mixed, queries.shape.with(-1, values.shape[values.shape.length - 1]));
  },
};

export const attentionOps = { attention, dot_attention };
