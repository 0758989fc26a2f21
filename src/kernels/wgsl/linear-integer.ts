import { BLOCK_CODES, isByteTable, isPacked, type PackedFormat } from "../../graph/format.js";
import { code, type Lines, range } from "../code.js";
import { depthOf, type LinearKernel, MAX_TAPS, weightFormats } from "../kernel.js";
import { spansOf } from "../staging.js";
import { readBytes, valuesOf } from "./decode.js";
import { eachTask, THREAD_ROWS, type TiledGeometry, tileShapeOf } from "./linear-tiled.js";
import { declareSection, finishLinear, linearShaderOf, loopBound, type SectionTile } from "./sections.js";
import type { Shader, WgslKernel } from "./shader.js";
import { readInput } from "./window.js";

/**
 * Tiled mat-mat in 8-bit integers. As a tile is staged, each half block of activations is rounded to i8 under its own scale,
 * and each block of weights becomes i8 exactly. A block's product is then eight packed dots, and a quarter of the traffic.
 * The tiles are indexed [block][half][row] for codes, and [block][row] for factors.
 */
const STEP_BLOCKS = 2;
const HALVES = range(2);

export function suitsPackedDots(kernel: LinearKernel): boolean {
  return (
    kernel.operands[kernel.input].columns % BLOCK_CODES === 0 &&
    weightFormats(kernel).every((format) => isPacked(format) && isByteTable(format.codeTable ?? []))
  );
}

function storeBlock(tile: string, stride: number, place: string, words: readonly string[], factors: string): Lines {
  return [
    HALVES.map(
      (half) =>
        `${tile}_codes[(block * 2 + ${half}) * ${stride} + ${place}] = vec4(${words.slice(4 * half, 4 * half + 4).join(", ")});`,
    ),
    `${tile}_factors[block * ${stride} + ${place}] = ${factors};`,
  ];
}

/**
 * An input's factors are its halves' scales, and then the sums of their rounded values. Peaks are found among bits,
 * where a NaN is the greatest, so that it reaches the result through the scale.
 */
function stageInput(shader: Shader, kernel: LinearKernel, stride: number): Lines {
  const chunk = readInput(shader, kernel, BLOCK_CODES, "input", "source", "chunk");
  const quads = valuesOf(chunk);
  const words = range(8).map((quad) => `word${quad}`);
  const halves = HALVES.map((half) => {
    const own = range(4).map((quad) => 4 * half + quad);
    return code`
      let peaks${half} = ${own.map((quad) => `bitcast<vec4<u32>>(abs(${quads[quad]}))`).reduce((a, b) => `max(${a}, ${b})`)};
      let peak${half} = bitcast<f32>(max(max(peaks${half}.x, peaks${half}.y), max(peaks${half}.z, peaks${half}.w)));
      let inverse${half} = 127.0 / max(peak${half}, 1e-30);
      ${own.map((quad) => `let ${words[quad]} = pack4xI8(vec4<i32>(round(${quads[quad]} * inverse${half})));`)}
      let total${half} = f32(${own.map((quad) => `dot4I8Packed(${words[quad]}, 0x01010101u)`).join(" + ")});`;
  });
  const factors = "vec4(peak0, peak1, peak0 * total0, peak1 * total1) / 127.0";
  return [chunk.lines, halves, storeBlock("input", stride, "line", words, factors)];
}

function sectionTile(shader: Shader, kernel: LinearKernel, index: number, geometry: TiledGeometry): SectionTile {
  const { taps } = kernel.sections[index];
  const section = declareSection(shader, kernel, index);
  const { rows, columns, inputStride, weightStride, weights, start, finish } = tileShapeOf(
    kernel.sections[index],
    geometry,
  );
  const blocks = depthOf(kernel) / BLOCK_CODES;
  const stage = (lines: number, busy: number, source: string, body: Lines): Lines =>
    eachTask(lines * STEP_BLOCKS, geometry.threads_x * geometry.threads_y, busy * STEP_BLOCKS, [
      `let line = task / ${STEP_BLOCKS};`,
      `let block = task % ${STEP_BLOCKS};`,
      `let chunk = min(first + block, ${blocks - 1});`,
      `let source = ${source};`,
      body,
    ]);
  const staged = taps.map(({ operand }, tap) => {
    const { lines, words, factors } = readBytes(shader, operand, "source", "chunk");
    const stored = storeBlock("weight", weightStride, `${tap * columns} + line`, words, `vec4(${factors.join(", ")})`);
    return stage(columns, tap * columns, section.weightRow(tap, "first_column + line"), [lines, stored]);
  });
  const load = (name: string, tile: string, stride: number, place: string): Lines => [
    HALVES.map((half) => `let ${name}_${half} = ${tile}_codes[(block * 2 + ${half}) * ${stride} + ${place}];`),
    `let ${name} = ${tile}_factors[block * ${stride} + ${place}];`,
  ];
  const product = (x: string, w: string, tap: number): string =>
    spansOf(kernel.operands[taps[tap].operand].format as PackedFormat)
      .map((halves, span) => {
        const dots = halves.map((half) => `f32(dot16(${x}_${half}, ${w}_${half})) * ${x}[${half}]`);
        const totals = halves.map((half) => `${x}[${2 + half}]`);
        return `(${dots.join(" + ")}) * ${w}[${2 * span}] + (${totals.join(" + ")}) * ${w}[${2 * span + 1}]`;
      })
      .join(" + ");

  const body = code`
    ${start}
    for (var first = 0; first < ${loopBound(blocks)}; first += ${STEP_BLOCKS}) {
      ${staged}
      ${stage(inputStride, taps.length * columns, section.inputRow("first_row + line"), stageInput(shader, kernel, inputStride))}
      workgroupBarrier();
      for (var block = 0; block < min(${STEP_BLOCKS}, ${blocks} - first); block++) {
        ${rows.map((row) => load(`x${row}`, "input", inputStride, `y + ${row}`))}
        ${weights.map(({ name, place, tap }) => [
          load(`w${name}`, "weight", weightStride, `x + ${place}`),
          rows.map((row) => `sum${row}_${name} += ${product(`x${row}`, `w${name}`, tap)};`),
        ])}
      }
      workgroupBarrier();
    }
    ${finish(section)}`;
  return { columns, body };
}

export function integerLinearShader(kernel: LinearKernel, geometry: TiledGeometry): WgslKernel {
  const lines = { input: geometry.threads_y * THREAD_ROWS, weight: geometry.threads_x * MAX_TAPS };
  const shader = linearShaderOf(kernel);
  shader.declare("tiles", () => [
    Object.entries(lines).map(([tile, count]) => [
      `var<workgroup> ${tile}_codes: array<vec4<u32>, ${2 * STEP_BLOCKS * count}>;`,
      `var<workgroup> ${tile}_factors: array<vec4<f32>, ${STEP_BLOCKS * count}>;`,
    ]),
    `fn dot16(a: vec4<u32>, b: vec4<u32>) -> i32 { return ${[..."xyzw"].map((part) => `dot4I8Packed(a.${part}, b.${part})`).join(" + ")}; }`,
  ]);
  return finishLinear(shader, kernel, {
    header: `// Tiles of ${lines.input} activation rows by ${lines.weight} weight rows, in 8-bit integers.`,
    workgroup: geometry.threads_x * geometry.threads_y,
    tileRows: lines.input,
    cell: { name: "input_factors[0]", type: "vec4" },
    tiles: kernel.sections.map((_, index) => sectionTile(shader, kernel, index, geometry)),
  });
}
