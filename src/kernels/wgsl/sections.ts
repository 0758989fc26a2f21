import { code, type Lines } from "../code.js";
import type { LinearKernel, Section } from "../kernel.js";
import { evaluate, runBody } from "./scalar.js";
import { Shader, type WgslKernel } from "./shader.js";

/** What both linear kernels share: the epilogue slot, and how workgroups are dealt out to sections and row tiles. */

export function linearShaderOf(kernel: LinearKernel): Shader {
  return new Shader(kernel, [
    kernel.input,
    ...kernel.sections.flatMap(({ taps }) => taps.map(({ operand }) => operand)),
  ]);
}

export interface SectionCode {
  /** The weight row of a tap, for a column. A column past the end gets the last one's, so that loops need no guard. */
  weightRow(tap: number, column: string): string;
  /** Runs the epilogue, if the row and column exist. */
  finish(row: string, column: string, taps: readonly string[]): string;
}

export function declareSection(shader: Shader, { columns, taps, body }: Section, index: number): SectionCode {
  const rowFunctions = taps.map(({ weightRow }, tap) => {
    const name = `weight_row${index}_${tap}`;
    return shader.declare(
      name,
      () => code`
      fn ${name}(item: i32) -> i32 {
        let column = min(item, ${columns - 1});
        ${evaluate(shader, body.code, [weightRow])}
        return v${weightRow};
      }`,
    );
  });
  const epilogue = shader.declare(
    `epilogue${index}`,
    () => code`
    fn epilogue${index}(row: i32, column: i32, ${taps.map((_, tap) => `tap${tap}: f32`).join(", ")}) {
      ${runBody(shader, body)}
    }`,
  );
  return {
    weightRow: (tap, column) => `${rowFunctions[tap]}(${column})`,
    finish: (row, column, sums) =>
      `if (${row} < rows && ${column} < ${columns}) { ${epilogue}(${row}, ${column}, ${sums.join(", ")}); }`,
  };
}

export interface SectionTile {
  /** The section's columns that one workgroup computes. */
  readonly columns: number;
  /** Sees `first_row`, `first_column`, `thread` and `rows`. */
  readonly body: Lines;
}

/** The workgroups of one tile of `tileRows` rows are consecutive, section after section. */
export function finishLinear(
  shader: Shader,
  kernel: LinearKernel,
  layout: { header: Lines; workgroup: number; tileRows: number; tiles: readonly SectionTile[] },
): WgslKernel {
  const { header, workgroup, tileRows, tiles } = layout;
  let perTile = 0;
  const branches = tiles.map(({ columns, body }, index) => {
    const name = shader.declare(
      `section${index}`,
      () => code`
      fn section${index}(first_row: i32, first_column: i32, thread: i32, rows: i32) {
        ${body}
      }`,
    );
    const start = perTile;
    perTile += Math.ceil(kernel.sections[index].columns / columns);
    return `${index > 0 ? "else " : ""}if (part < ${perTile}) { ${name}(first_row, (part - ${start}) * ${columns}, thread, rows); }`;
  });
  const main = code`
    let first_row = group / ${perTile} * ${tileRows};
    let part = group % ${perTile};
    if (first_row >= rows) { return; }
    ${branches}`;
  return shader.finish(header, workgroup, main, (rows) => perTile * Math.ceil(rows / tileRows));
}
