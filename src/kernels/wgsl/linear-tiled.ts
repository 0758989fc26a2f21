import { BLOCK_CODES } from "../../graph/format.js";
import type { LinearGeometry } from "../../host/profile.js";
import { code, type Lines, range } from "../code.js";
import { type LinearKernel, MAX_TAPS } from "../kernel.js";
import { chunkSize, readChunk, valuesOf } from "./decode.js";
import { declareSection, finishLinear, finishTile, linearShaderOf, type SectionTile } from "./sections.js";
import type { Shader, WgslKernel } from "./shader.js";

/**
 * Mat-mat through workgroup memory. Each thread computes 4 activation rows by 4 weight rows, so 16 x 16 threads make a
 * 64 x 64 tile. For every 32 values of depth the workgroup unpacks both operands once, into arrays of vec4<f32> indexed
 * [quad of depth][row]. A thread's weight rows are threads_x apart, so that neighbours read neighbouring vectors.
 */
type TiledGeometry = Extract<LinearGeometry, { style: "tiled" }>;

const THREAD_ROWS = 4;
const STEP = BLOCK_CODES;
const QUADS = STEP / 4;

interface Staging {
  readonly operand: number;
  /** The array that takes the values, and its length along rows. */
  readonly tile: string;
  readonly stride: number;
  /** How many rows to stage; and for row number `line`, its row in the operand and its place in the tile. */
  readonly count: number;
  readonly source: string;
  readonly place: string;
}

/** Shares out the chunks of one depth step. `busy` threads already have work, and the next ones are taken first. */
function stage(
  shader: Shader,
  { operand, tile, stride, count, source, place }: Staging,
  threads: number,
  busy: number,
): [Lines, number] {
  const { columns } = shader.operands[operand];
  const size = chunkSize([shader.operands[operand]]);
  const perRow = STEP / size;
  const chunk = readChunk(shader, operand, size, "staged", "source", "chunk");
  const quads = valuesOf(chunk);
  const store = (value: (quad: number) => string): Lines =>
    quads.map((_, quad) => `${tile}[at + ${quad * stride}] = ${value(quad)};`);
  const copy = [chunk.lines, store((quad) => quads[quad])];
  const lines = code`
    for (var task = (thread + ${threads - (busy % threads)}) % ${threads}; task < ${count * perRow}; task += ${threads}) {
      let line = task / ${perRow};
      let source = ${source};
      let chunk = step * ${perRow} + task % ${perRow};
      let at = task % ${perRow} * ${quads.length * stride} + ${place};
      ${columns % STEP === 0 ? copy : [`if (chunk * ${size} < ${columns}) {`, copy, "} else {", store(() => "vec4(0.0)"), "}"]}
    }`;
  return [lines, busy + count * perRow];
}

function sectionTile(
  shader: Shader,
  kernel: LinearKernel,
  index: number,
  { threads_x, threads_y }: TiledGeometry,
): SectionTile {
  const { taps } = kernel.sections[index];
  const section = declareSection(shader, kernel, index);
  const { inputRow, weightRow } = section;
  const items = range(Math.floor(MAX_TAPS / taps.length));
  const rows = range(THREAD_ROWS);
  const columns = items.length * threads_x;
  const [inputStride, weightStride] = [threads_y * THREAD_ROWS, threads_x * MAX_TAPS];
  const weights = items.flatMap((item) =>
    taps.map((_, tap) => ({ name: `${item}_${tap}`, place: tap * columns + item * threads_x })),
  );

  const stagings: Staging[] = [
    ...taps.map(({ operand }, tap) => ({
      operand,
      tile: "weight_tile",
      stride: weightStride,
      count: columns,
      source: weightRow(tap, "first_column + line"),
      place: `${tap * columns} + line`,
    })),
    {
      operand: kernel.input,
      tile: "input_tile",
      stride: inputStride,
      count: inputStride,
      source: inputRow("first_row + line"),
      place: "line",
    },
  ];
  let busy = 0;
  const staged = stagings.map((staging) => {
    const [lines, after] = stage(shader, staging, threads_x * threads_y, busy);
    busy = after;
    return lines;
  });

  const sums = rows.map((row) => items.map((item) => taps.map((_, tap) => `sum${row}_${item}_${tap}`)));
  const body = code`
    let x = thread % ${threads_x};
    let y = thread / ${threads_x} * ${THREAD_ROWS};
    ${sums.flat(2).map((sum) => `var ${sum} = 0.0;`)}
    for (var step = 0; step < ${Math.ceil(kernel.operands[kernel.input].columns / STEP)}; step++) {
      ${staged}
      workgroupBarrier();
      for (var quad = 0; quad < ${QUADS}; quad++) {
        ${rows.map((row) => `let x${row} = input_tile[quad * ${inputStride} + y + ${row}];`)}
        ${weights.map(({ name, place }) => `let w${name} = weight_tile[quad * ${weightStride} + x + ${place}];`)}
        ${rows.map((row) => weights.map(({ name }) => `sum${row}_${name} += dot(x${row}, w${name});`))}
      }
      workgroupBarrier();
    }
    ${finishTile(section, sums, "first_row + y", "first_column + x", threads_x)}`;
  return { columns, body };
}

export function tiledLinearShader(kernel: LinearKernel, geometry: TiledGeometry): WgslKernel {
  const { threads_x, threads_y } = geometry;
  const shader = linearShaderOf(kernel);
  shader.declare("tiles", () => [
    `var<workgroup> input_tile: array<vec4<f32>, ${QUADS * threads_y * THREAD_ROWS}>;`,
    `var<workgroup> weight_tile: array<vec4<f32>, ${QUADS * threads_x * MAX_TAPS}>;`,
  ]);
  return finishLinear(shader, kernel, {
    header: `// Tiles of ${threads_y * THREAD_ROWS} activation rows by ${threads_x * MAX_TAPS} weight rows, ${STEP} deep.`,
    workgroup: threads_x * threads_y,
    tileRows: threads_y * THREAD_ROWS,
    cell: { name: "input_tile[0]", type: "vec4" },
    tiles: kernel.sections.map((_, index) => sectionTile(shader, kernel, index, geometry)),
  });
}
