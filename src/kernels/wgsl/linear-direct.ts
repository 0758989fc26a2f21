import type { LinearGeometry } from "../../host/profile.js";
import { code, type Lines, powerOfTwoAtMost, range } from "../code.js";
import { depthOf, type LinearKernel, MAX_TAPS } from "../kernel.js";
import { type Chunk, chunkSize, readChunk, valuesOf } from "./decode.js";
import { declareSection, finishLinear, finishTile, linearShaderOf, loopBound, type SectionTile } from "./sections.js";
import { type Shader, type WgslKernel, WORKGROUP_BYTES } from "./shader.js";
import { readInput } from "./window.js";

/**
 * Mat-vec, for one or several activation rows; with a large register tile it is also a software adapter's mat-mat.
 *
 * A team of threads shares a set of weight rows. Thread t of the team takes chunks t, t + team, ... of each, so that
 * neighbouring threads read neighbouring 16 bytes. Every sum has a named f32 accumulator, since an indexed private array
 * spills. A quantized chunk costs one multiply by its scale, and its bias multiplies the sum of the activations. Each
 * activation row has the same code, so a row's sum does not depend on how many rows there are.
 */
type DirectGeometry = Extract<LinearGeometry, { style: "direct" }>;

/** Adds one chunk's products to `sum`. `totals` collects the sums of activations that biases need. */
function accumulate(
  sum: string,
  weights: Chunk,
  name: string,
  inputs: readonly string[],
  totals: Map<string, string>,
): Lines {
  let next = 0;
  return weights.spans.map(({ quads, scale, bias }) => {
    const own = inputs.slice(next, next + quads.length);
    const total = `${name}_total${next}_${quads.length}`;
    next += quads.length;
    const product = quads.map((quad, index) => `dot(${quad}, ${own[index]})`).join(" + ");
    if (bias) totals.set(total, `let ${total} = dot(${own.join(" + ")}, vec4(1.0));`);
    return `${sum} += ${scale ? `${scale} * (${product})` : product}${bias ? ` + ${bias} * ${total}` : ""};`;
  });
}

function sectionTile(shader: Shader, kernel: LinearKernel, index: number, geometry: DirectGeometry): SectionTile {
  const { taps } = kernel.sections[index];
  const { workgroup } = geometry;
  const section = declareSection(shader, kernel, index);
  const { inputRow, weightRow, finish } = section;
  const size = chunkSize(
    [kernel.input, ...taps.map(({ operand }) => operand)].map((operand) => kernel.operands[operand]),
  );
  const chunks = Math.ceil(depthOf(kernel) / size);
  const team = Math.min(geometry.threads_per_row, workgroup, powerOfTwoAtMost(chunks));
  const items = range(Math.max(1, Math.floor(geometry.rows_per_thread / taps.length)));
  const rows = range(geometry.columns);
  const weights = items.flatMap((item) =>
    taps.map(({ operand }, tap) => ({ item, tap, operand, name: `w${item}_${tap}` })),
  );
  const sumOf = (row: number, item: number, tap: number): string => `sum${row}_${item}_${tap}`;
  const sums = rows.flatMap((row) => weights.map(({ item, tap }) => sumOf(row, item, tap)));

  const inputs = rows.map((row) => readInput(shader, kernel, size, `x${row}`, `row${row}`, "chunk"));
  const totals = new Map<string, string>();
  const products = weights.map(({ item, tap, operand, name }) => {
    const chunk = readChunk(shader, operand, size, name, `${name}_row`, "chunk");
    return [
      chunk.lines,
      rows.map((row) => accumulate(sumOf(row, item, tap), chunk, `x${row}`, valuesOf(inputs[row]), totals)),
    ];
  });

  const tile = rows.map((row) => items.map((item) => taps.map((_, tap) => sumOf(row, item, tap))));
  const alone = finishTile(section, tile, "first_row", "column", 1);
  const results = tile.flat();
  const finishResult = finish(
    `first_row + result / ${items.length}`,
    `column + result % ${items.length}`,
    taps.map((_, tap) => `tap${tap}`),
  );
  // After the barrier each thread of a team finishes one result, by adding the team's partial sums in order.
  const together = code`
    ${sums.map((sum, slot) => `partial[${slot * workgroup} + thread] = ${sum};`)}
    workgroupBarrier();
    for (var result = lane; result < ${results.length}; result += ${team}) {
      ${taps.map((_, tap) => `var tap${tap} = 0.0;`)}
      for (var i = 0; i < ${team}; i++) {
        ${taps.map((_, tap) => `tap${tap} += partial[(result * ${taps.length} + ${tap}) * ${workgroup} + thread - lane + i];`)}
      }
      ${finishResult}
    }`;
  // Where a subgroup holds the whole team, that takes no barrier and no memory. The branch is on a uniform value.
  const bySubgroups = code`
    let width = min(${team}, i32(subgroup));
    for (var offset = 1u; offset < u32(width); offset *= 2u) {
      ${sums.map((sum) => `${sum} += subgroupShuffleXor(${sum}, offset);`)}
    }
    if (width < ${team}) {
      ${sums.map((sum, slot) => `partial[${slot * workgroup} + thread] = ${sum};`)}
      workgroupBarrier();
      ${sums.map((sum) => `${sum} = 0.0;`)}
      for (var i = 0; i < ${team}; i += width) {
        ${sums.map((sum, slot) => `${sum} += partial[${slot * workgroup} + thread - lane + i];`)}
      }
    }
    for (var result = lane; result < ${results.length}; result += ${team}) {
      ${taps.map((_, tap) => `let tap${tap} = ${results.map((own) => own[tap]).reduce((other, sum, at) => `select(${other}, ${sum}, result == ${at})`)};`)}
      ${finishResult}
    }`;
  const body = code`
    let lane = thread % ${team};
    let column = first_column + thread / ${team} * ${items.length};
    ${weights.map(({ item, tap, name }) => `let ${name}_row = ${weightRow(tap, `column + ${item}`)};`)}
    ${rows.map((row) => `let row${row} = ${inputRow(`first_row + ${row}`)};`)}
    ${sums.map((sum) => `var ${sum} = 0.0;`)}
    for (var chunk = ${team === 1 ? 0 : "lane"}; chunk < ${loopBound(chunks)}; chunk += ${team}) {
      ${inputs.map(({ lines }) => lines)}
      ${[...totals.values()]}
      ${products}
    }
    ${team === 1 ? alone : geometry.subgroups ? bySubgroups : together}`;
  return { columns: (workgroup / team) * items.length, body };
}

export function directLinearShader(kernel: LinearKernel, wanted: DirectGeometry): WgslKernel {
  const shader = linearShaderOf(kernel);
  const geometry = { ...wanted, columns: Math.min(wanted.columns, kernel.rows.bound) };
  if (geometry.threads_per_row > 1) {
    if (geometry.subgroups) shader.enable("subgroups");
    const perRow = geometry.workgroup * Math.max(geometry.rows_per_thread, MAX_TAPS);
    geometry.columns = Math.max(1, Math.min(geometry.columns, Math.floor(WORKGROUP_BYTES / 4 / perRow)));
    shader.declare("partial", () => `var<workgroup> partial: array<f32, ${perRow * geometry.columns}>;`);
  }
  const { workgroup, threads_per_row, rows_per_thread, columns } = geometry;
  return finishLinear(shader, kernel, {
    header: `// Up to ${threads_per_row} threads share ${rows_per_thread} weight rows, for ${columns} activation rows.`,
    workgroup,
    tileRows: columns,
    cell: threads_per_row > 1 ? { name: "partial[0]", type: "f32" } : undefined,
    tiles: kernel.sections.map((_, index) => sectionTile(shader, kernel, index, geometry)),
  });
}
