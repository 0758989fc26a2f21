import { ROW_FIELDS, type RowField } from "../../graph/ops/attention.js";
import { BYTE_GROUP, byteEntryOf } from "../../graph/ops/sequence.js";
import { INFINITY_BITS } from "../../graph/scalar.js";
import { code, type Lines, powerOfTwoAtLeast, powerOfTwoAtMost, range } from "../code.js";
import { type AttentionKernel, LEAST_BIASED_SCORE, NO_SCORE, partialOf, sharedHeads } from "../kernel.js";
import { loadElement, readChunk } from "./decode.js";
import { keepNan, magnitudeBits, nanUnlessBelow } from "./floats.js";
import { storeElements } from "./scalar.js";
import { floatLiteral, Shader, type WgslKernel, WORKGROUP_BYTES } from "./shader.js";

/**
 * Attention with an online softmax. Caches are [sequence][position % capacity][kv head][value], read in chunks of 8.
 *
 * A unit is one row and the query heads that share its reads of a KV head. Its keys are dealt round to slices by their
 * distance from the first visible one. Each slice keeps a running (best score, total weight, weighted values), and the
 * slices are merged in order at the end. So a row's result does not depend on other rows. With N splits, split s takes
 * rounds s, s + N, s + 2N... of the keys, and leaves its state in `partials` for a second dispatch to merge likewise.
 */
const CHUNK = 8;
/** A sink this far above every score leaves nothing of the values, and its weight still fits an f32. */
const MOST_SINK_LEAD = 80;

interface Layout {
  readonly shader: Shader;
  readonly kernel: AttentionKernel;
  /** The query heads of one unit. */
  readonly heads: readonly number[];
  /** Of a value. */
  readonly size: number;
  readonly chunks: number;
  /** Of a query or key. */
  readonly keyChunks: number;
}

function layoutOf(kernel: AttentionKernel, mostHeads: number): Layout {
  const [queries, keys, values] = kernel.ports;
  const { valueSize: size, keySize } = kernel;
  const shared = sharedHeads(kernel, Math.min(kernel.geometry.shared_heads, mostHeads));
  return {
    shader: new Shader(
      kernel,
      [queries, keys, values].filter((operand) => kernel.operands[operand].format !== "i32"),
    ),
    kernel,
    heads: range(shared),
    size,
    chunks: Math.ceil(size / CHUNK),
    keyChunks: Math.ceil(keySize / CHUNK),
  };
}

/** Sets `<name>_0` and `<name>_1` to a chunk of a row of the queries or of a cache. */
function readValues({ shader, kernel }: Layout, operand: number, name: string, row: string, chunk: string): Lines {
  if (shader.operands[operand].format !== "i32") return readChunk(shader, operand, CHUNK, name, row, chunk).lines;
  const { peaks, words } = byteEntryOf(operand === kernel.ports[2] ? kernel.valueSize : kernel.keySize);
  const word = (index: string): string => shader.word(operand, `${row} * ${words} + ${index}`);
  return [
    `let ${name}_peak = bitcast<f32>(${word(`${peaks} + ${chunk} / ${BYTE_GROUP / CHUNK}`)});`,
    range(2).map((half) => `let ${name}_${half} = unpack4x8snorm(${word(`${chunk} * 2 + ${half}`)}) * ${name}_peak;`),
  ];
}

/** From `unit`: `split`, `query` (the first of its rows of Q), `first` and `last` (positions), and what `entryOf` needs. */
function locateUnit({ shader, kernel, heads }: Layout): Lines {
  const { ports, kvHeads, capacity, window } = kernel;
  const field = (name: RowField): string =>
    loadElement(shader, ports[3], `row * ${ROW_FIELDS.length} + ${ROW_FIELDS.indexOf(name)}`);
  return code`
    let split = unit % ${kernel.splits};
    let query = unit / ${kernel.splits} * ${heads.length};
    let row = query / ${kernel.heads};
    let base = ${field("sequence")} * ${capacity * kvHeads} + query % ${kernel.heads} / ${kernel.heads / kvHeads};
    let last = ${field("last")};
    let first = ${window === undefined ? field("first") : `max(${field("first")}, last - ${window - 1})`};
    ${kernel.bias && `let bias_row = ${field("biasRow")} + query % ${kernel.heads} * ${kernel.bias.headStride};`}`;
}

function entryOf({ capacity, kvHeads, window }: AttentionKernel, position: string): string {
  return `base + ${window === undefined ? `(${position})` : `(${position}) % ${capacity}`} * ${kvHeads}`;
}

/** The score of a key at `position`, from its dot product with a head of the unit. */
function scoreOf({ shader, kernel }: Layout, head: number, product: string, position: string): string {
  const { scale, softCap, bias, capacity } = kernel;
  let score = `(${product}) * ${floatLiteral(scale)}`;
  if (softCap) {
    const capped = `${floatLiteral(softCap)} * tanh(clamp(score / ${floatLiteral(softCap)}, -10.0, 10.0))`;
    const name = shader.declare(
      "soft_cap",
      () => `fn soft_cap(score: f32) -> f32 { return ${nanUnlessBelow(capped, "score")}; }`,
    );
    score = `${name}(${score})`;
  }
  if (!bias) return score;
  const least = floatLiteral(LEAST_BIASED_SCORE);
  const name = shader.declare(
    "floor_score",
    () => code`
      fn floor_score(score: f32) -> f32 {
        return select(score, ${least}, score < ${least} && ${magnitudeBits("score")} < ${INFINITY_BITS}u);
      }`,
  );
  const index = `(bias_row + ${head * bias.headStride}) * ${capacity} + ${position}`;
  return `${name}(${score} + ${loadElement(shader, bias.operand, index)})`;
}

/** The softmax's denominator for a head of the unit: the keys' total weight, and its sink's. */
function denominatorOf({ shader, kernel }: Layout, head: string, best: string, total: string): string {
  if (kernel.sinks === undefined) return total;
  const sink = loadElement(shader, kernel.sinks, `(query + ${head}) % ${kernel.heads}`);
  return `${total} + ${keepNan(shader, sink, `exp(min(${sink} - ${best}, ${MOST_SINK_LEAD}.0))`)}`;
}

/** Takes `score<head>` into a slice's running state, and leaves `keep<head>` and `weight<head>` for its values. */
function advanceSoftmax(head: number): Lines {
  return code`
    let raised${head} = max(best${head}, score${head});
    let keep${head} = exp(best${head} - raised${head});
    let weight${head} = exp(score${head} - raised${head});
    best${head} = raised${head};
    total${head} = total${head} * keep${head} + weight${head};`;
}

function startSoftmax(heads: readonly number[], quads: number): Lines {
  return heads.map((head) => [
    `var best${head} = ${floatLiteral(NO_SCORE)};`,
    `var total${head} = 0.0;`,
    range(quads).map((quad) => `var mixed${head}_${quad} = vec4(0.0);`),
  ]);
}

/** Workgroup memory for `slices` slices in all: per slice and head, (best, total) and the weighted values. */
function declareSlices({ shader, heads, chunks }: Layout, slices: number): void {
  shader.declare("slices", () => [
    `var<workgroup> slice_stats: array<vec2<f32>, ${slices * heads.length}>;`,
    `var<workgroup> slice_values: array<vec4<f32>, ${slices * heads.length * chunks * 2}>;`,
  ]);
}

function storeQuad({ shader, kernel, size }: Layout, head: string, quad: string, value: string): Lines {
  const store = (part: number): Lines =>
    storeElements(shader, kernel.ports[4], `(query + ${head}) * ${size} + ${quad} * 4 + ${part}`, [
      `${value}[${part}]`,
    ]);
  return range(4).map((part) =>
    size % CHUNK === 0 ? store(part) : [`if (${quad} * 4 + ${part} < ${size}) {`, store(part), "}"],
  );
}

/** A word of `partials`, for a head of the unit. */
function partialWord({ shader, kernel }: Layout, head: string, float: string | number): string {
  return shader.word(
    kernel.partials as number,
    `((query + ${head}) * ${kernel.splits} + split) * ${partialOf(kernel).floats} + ${float}`,
  );
}

/** Stores a quad of a unit's weighted values: as the result, or if keys are split, with its best score and total weight. */
function finishQuad(layout: Layout, head: string, quad: string, [mixed, best, total]: readonly string[]): Lines {
  if (layout.kernel.splits === 1)
    return [`${mixed} /= ${denominatorOf(layout, head, best, total)};`, storeQuad(layout, head, quad, mixed)];
  const places = partialOf(layout.kernel);
  const store = (float: string | number, value: string): string =>
    `${partialWord(layout, head, float)} = bitcast<u32>(${value});`;
  return [
    range(4).map((part) => store(`${quad} * 4 + ${part}`, `${mixed}[${part}]`)),
    `if (${quad} == 0) { ${store(places.best, best)} ${store(places.total, total)} }`,
  ];
}

/** Threads `lane`, `lane + team`, ... each merge one quad of the result, over `count` slices. */
function mergeSlices(layout: Layout, count: number, team: number): Lines {
  const { heads, chunks } = layout;
  const quads = chunks * 2;
  return code`
    for (var task = lane; task < ${heads.length * quads}; task += ${team}) {
      let head = task / ${quads};
      let quad = task % ${quads};
      var best = ${floatLiteral(NO_SCORE)};
      for (var i = 0; i < ${count}; i++) { best = max(best, slice_stats[i * ${heads.length} + head].x); }
      var total = 0.0;
      var mixed = vec4(0.0);
      for (var i = 0; i < ${count}; i++) {
        let at = i * ${heads.length} + head;
        let weight = exp(slice_stats[at].x - best);
        total += weight * slice_stats[at].y;
        mixed += weight * slice_values[at * ${quads} + quad];
      }
      ${finishQuad(layout, "head", "quad", ["mixed", "best", "total"])}
    }`;
}

/** A thread is a slice, and holds whole heads in registers. There is one barrier at most. */
function registerAttention(kernel: AttentionKernel): WgslKernel {
  const layout = layoutOf(kernel, 256 / Math.max(kernel.keySize, kernel.valueSize));
  const { shader, heads, chunks, keyChunks } = layout;
  const [queries, keys, values] = kernel.ports;
  const most = powerOfTwoAtMost(WORKGROUP_BYTES / (heads.length * (chunks * 32 + 16)));
  const team = Math.min(kernel.geometry.threads_per_query, most);
  const workgroup = team === 1 ? 8 : team;
  const perRow = (kernel.heads / heads.length) * kernel.splits;
  const quads = range(chunks * 2);
  const read = (operand: number, name: string, row: string, count: number): Lines =>
    range(count).map((chunk) => readValues(layout, operand, `${name}_${chunk}`, row, String(chunk)));
  const part = (name: string, quad: number): string => `${name}_${quad >> 1}_${quad & 1}`;
  const product = (head: number): string =>
    range(2 * keyChunks)
      .map((quad) => `dot(${part(`q${head}`, quad)}, ${part("k", quad)})`)
      .join(" + ");
  if (team > 1) declareSlices(layout, team);

  const alone = heads.map((head) =>
    quads.map((quad) =>
      finishQuad(layout, `${head}`, `${quad}`, [`mixed${head}_${quad}`, `best${head}`, `total${head}`]),
    ),
  );
  const together = code`
    ${heads.map((head) => [
      `slice_stats[lane * ${heads.length} + ${head}] = vec2(best${head}, total${head});`,
      quads.map(
        (quad) =>
          `slice_values[(lane * ${heads.length} + ${head}) * ${quads.length} + ${quad}] = mixed${head}_${quad};`,
      ),
    ])}
    workgroupBarrier();
    ${mergeSlices(layout, team, team)}`;
  const main = code`
    let unit = ${team === 1 ? `group * ${workgroup} + thread` : "group"};
    let lane = ${team === 1 ? 0 : "thread"};
    if (unit >= rows * ${perRow}) { return; }
    ${locateUnit(layout)}
    ${heads.map((head) => read(queries, `q${head}`, `(query + ${head})`, keyChunks))}
    ${startSoftmax(heads, quads.length)}
    for (var position = first + split * ${team} + lane; position <= last; position += ${kernel.splits * team}) {
      let entry = ${entryOf(kernel, "position")};
      ${read(keys, "k", "entry", keyChunks)}
      ${heads.map((head) => [`let score${head} = ${scoreOf(layout, head, product(head), "position")};`, advanceSoftmax(head)])}
      ${read(values, "v", "entry", chunks)}
      ${heads.map((head) => quads.map((quad) => `mixed${head}_${quad} = mixed${head}_${quad} * keep${head} + weight${head} * ${part("v", quad)};`))}
    }
    ${team === 1 ? alone : together}`;
  return shader.finish(
    `// ${team} threads for each row and ${heads.length} heads, with whole heads in registers.`,
    workgroup,
    main,
    (rows) => Math.ceil((rows * perRow * team) / workgroup),
  );
}

/**
 * A workgroup is a unit. For each tile of keys, every thread first scores one key. Then a slice is as many threads as a
 * head has chunks, so neighbouring threads read neighbouring values, and a thread holds 8 sums a head.
 */
function tiledAttention(kernel: AttentionKernel): WgslKernel {
  const [queries, keys, values] = kernel.ports;
  const team = Math.max(kernel.geometry.threads_per_query, powerOfTwoAtLeast(kernel.valueSize / CHUNK));
  const layout = layoutOf(kernel, (WORKGROUP_BYTES - 64) / (team * 44 + (kernel.keySize + CHUNK) * 4));
  const { shader, heads, chunks, keyChunks } = layout;
  const slices = Math.floor(team / chunks);
  const perRow = (kernel.heads / heads.length) * kernel.splits;
  const halves = range(2);
  const product = (head: number): string =>
    halves.map((half) => `dot(query_tile[(${head * keyChunks} + chunk) * 2 + ${half}], k_${half})`).join(" + ");
  declareSlices(layout, slices);
  shader.declare("tile", () => [
    `var<workgroup> query_tile: array<vec4<f32>, ${heads.length * keyChunks * 2}>;`,
    `var<workgroup> scores: array<f32, ${heads.length * team}>;`,
    "var<workgroup> key_count: i32;",
  ]);

  const main = code`
    let unit = group;
    let lane = thread;
    if (unit >= rows * ${perRow}) { return; }
    ${locateUnit(layout)}
    for (var task = lane; task < ${heads.length * keyChunks}; task += ${team}) {
      ${readValues(layout, queries, "q", `(query + task / ${keyChunks})`, `(task % ${keyChunks})`)}
      ${halves.map((half) => `query_tile[task * 2 + ${half}] = q_${half};`)}
    }
    if (lane == 0) { key_count = last + 1 - first; }
    let count = workgroupUniformLoad(&key_count);
    let slice = lane / ${chunks};
    let own = lane % ${chunks};
    ${startSoftmax(heads, 2)}
    for (var start = unit % ${kernel.splits} * ${team}; start < count; start += ${kernel.splits * team}) {
      let in_tile = min(${team}, count - start);
      if (lane < in_tile) {
        let entry = ${entryOf(kernel, "first + start + lane")};
        ${heads.map((head) => `var sum${head} = 0.0;`)}
        for (var chunk = 0; chunk < ${keyChunks}; chunk++) {
          ${readValues(layout, keys, "k", "entry", "chunk")}
          ${heads.map((head) => `sum${head} += ${product(head)};`)}
        }
        ${heads.map((head) => `scores[${head * team} + lane] = ${scoreOf(layout, head, `sum${head}`, "first + start + lane")};`)}
      }
      workgroupBarrier();
      for (var key = select(in_tile, slice, slice < ${slices}); key < in_tile; key += ${slices}) {
        let entry = ${entryOf(kernel, "first + start + key")};
        ${readValues(layout, values, "v", "entry", "own")}
        ${heads.map((head) => [
          `let score${head} = scores[${head * team} + key];`,
          advanceSoftmax(head),
          halves.map(
            (half) => `mixed${head}_${half} = mixed${head}_${half} * keep${head} + weight${head} * v_${half};`,
          ),
        ])}
      }
      workgroupBarrier();
    }
    if (slice < ${slices}) {
      ${heads.map((head) => [
        `if (own == 0) { slice_stats[slice * ${heads.length} + ${head}] = vec2(best${head}, total${head}); }`,
        halves.map(
          (half) =>
            `slice_values[((slice * ${heads.length} + ${head}) * ${chunks} + own) * 2 + ${half}] = mixed${head}_${half};`,
        ),
      ])}
    }
    workgroupBarrier();
    ${mergeSlices(layout, slices, team)}`;
  return shader.finish(
    `// A workgroup for each row and ${heads.length} heads, over tiles of ${team} keys.`,
    team,
    main,
    (rows) => rows * perRow,
  );
}

const MERGE_WORKGROUP = 64;

/** A thread merges one quad of one head. */
function mergeSplits(kernel: AttentionKernel): WgslKernel {
  const layout = layoutOf(kernel, 1);
  const places = partialOf(layout.kernel);
  const perRow = kernel.heads * layout.chunks * 2;
  const load = (float: string | number): string => `bitcast<f32>(${partialWord(layout, "0", float)})`;
  const eachSplit = `for (var split = 0; split < ${kernel.splits}; split++)`;
  const main = code`
    let item = group * ${MERGE_WORKGROUP} + thread;
    if (item >= rows * ${perRow}) { return; }
    let query = item / ${layout.chunks * 2};
    let quad = item % ${layout.chunks * 2};
    var best = ${floatLiteral(NO_SCORE)};
    ${eachSplit} { best = max(best, ${load(places.best)}); }
    var total = 0.0;
    var mixed = vec4(0.0);
    ${eachSplit} {
      let weight = exp(${load(places.best)} - best);
      total += weight * ${load(places.total)};
      mixed += weight * vec4(${range(4)
        .map((part) => load(`quad * 4 + ${part}`))
        .join(", ")});
    }
    mixed /= ${denominatorOf(layout, "0", "best", "total")};
    ${storeQuad(layout, "0", "quad", "mixed")}`;
  return layout.shader.finish(`// Merges ${kernel.splits} splits.`, MERGE_WORKGROUP, main, (rows) =>
    Math.ceil((rows * perRow) / MERGE_WORKGROUP),
  );
}

export function attentionShader(kernel: AttentionKernel): WgslKernel {
  if (kernel.merges) return mergeSplits(kernel);
  return kernel.geometry.style === "registers" ? registerAttention(kernel) : tiledAttention(kernel);
}
