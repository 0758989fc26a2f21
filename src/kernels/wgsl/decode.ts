import { BLOCK_CODES, dtypeOf, isPacked, type PackedFormat, packedLayout } from "../../graph/format.js";
import { code, type Lines, range } from "../code.js";
import type { Operand } from "../kernel.js";
import { floatLiteral, type Shader } from "./shader.js";

/** The weight decoder: how any operand is read, an element or a chunk at a time. `PackedFormat` has the byte layout. */

function codeTable(shader: Shader, operand: number, values: readonly number[]): string {
  const name = `levels${operand}`;
  return shader.declare(
    name,
    () => `var<private> ${name}: array<f32, ${values.length}> = array(${values.map(floatLiteral).join(", ")});`,
  );
}

/** Declares a function that gives (scale, bias) for the weight at (row, column). */
function scaleFunction(shader: Shader, operand: number, format: PackedFormat): string {
  const { rows, columns } = shader.operands[operand];
  const { scales, subScales } = packedLayout(format, rows, columns);
  const name = `scale${operand}`;
  const indexOf = (size: number): string => `row * ${columns / size} + (column / ${size})`;
  const signedByte = (index: string, offset: number): string =>
    `f32(extractBits(bitcast<i32>(${shader.word(operand, `((${index}) >> 2)`, offset)}), u32((${index}) & 3) * 8u, 8u))`;
  return shader.declare(name, () => {
    const byte = `extractBits(${shader.word(operand, "(group >> 2)", scales.offset)}, u32(group & 3) * 8u, 8u)`;
    const group = format.powerScales
      ? `vec2(bitcast<f32>((max(${byte}, 1u) - 1u) << 23u), 0.0)`
      : format.bias
        ? `unpack2x16float(${shader.word(operand, "group", scales.offset)})`
        : `vec2(unpack2x16float(${shader.word(operand, "(group >> 1)", scales.offset)} >> (u32(group & 1) * 16u)).x, 0.0)`;
    const sub =
      subScales &&
      (format.bias
        ? `vec2(${signedByte("sub * 2", subScales.offset)}, ${signedByte("sub * 2 + 1", subScales.offset)})`
        : signedByte("sub", subScales.offset));
    return code`
      fn ${name}(row: i32, column: i32) -> vec2<f32> {
        let group = ${indexOf(format.groupSize)};
        ${format.subGroupSize !== undefined && `let sub = ${indexOf(format.subGroupSize)};`}
        return ${group}${sub && ` * ${sub}`};
      }`;
  });
}

function packedElement(shader: Shader, operand: number, format: PackedFormat): Lines {
  const { rows, columns } = shader.operands[operand];
  const planes = packedLayout(format, rows, columns).planes.map(({ offset, rowBytes, width, shift }) => {
    const word = shader.word(operand, `row * ${rowBytes / 4} + (column >> 5) * ${width} + quad % ${width}`, offset);
    return `level |= ((${word} >> u32((column & 3) * 8 + quad / ${width} * ${width})) & ${2 ** width - 1}u) << ${shift}u;`;
  });
  const level = format.codeTable
    ? `${codeTable(shader, operand, format.codeTable)}[level]`
    : `f32(i32(level) - ${format.zeroPoint ?? 0})`;
  return code`
    let row = index / ${columns};
    let column = index % ${columns};
    let quad = (column >> 2) & 7;
    var level = 0u;
    ${planes}
    let scale = ${scaleFunction(shader, operand, format)}(row, column);
    return scale.x * ${level} + scale.y;`;
}

/** An expression for the element at a flat index. */
export function loadElement(shader: Shader, operand: number, index: string): string {
  const { format } = shader.operands[operand];
  const name = `load${operand}`;
  const body = (): Lines => {
    if (isPacked(format)) return packedElement(shader, operand, format);
    const half = `${shader.word(operand, "(index >> 1)")} >> (u32(index & 1) * 16u)`;
    if (format === "f16") return `return unpack2x16float(${half}).x;`;
    if (format === "bf16") return `return bitcast<f32>((${half}) << 16u);`;
    return format === "bool"
      ? `return ${shader.word(operand, "index")} != 0u;`
      : `return bitcast<${format}>(${shader.word(operand, "index")});`;
  };
  return `${shader.declare(name, () => [`fn ${name}(index: i32) -> ${dtypeOf(format)} {`, body(), "}"])}(${index})`;
}

/** Values that share a scale. A value is `scale * quad + bias`; without `scale` it is the quad itself. */
export interface Span {
  /** Names of vec4<f32> values. */
  readonly quads: readonly string[];
  readonly scale?: string;
  readonly bias?: string;
}

export interface Chunk {
  readonly lines: Lines;
  readonly spans: readonly Span[];
}

/**
 * The values of a row that are read at once: 16 bytes of half floats, or a block of codes. Rows that are not whole
 * chunks are read a quad at a time, which keeps their much longer code from being unrolled.
 */
export function chunkSize(operands: readonly Operand[]): number {
  const size = operands.some(({ format }) => isPacked(format)) ? BLOCK_CODES : 8;
  return operands[0].columns % size === 0 ? size : 4;
}

/** Loads a block's words. `wordOf` gives the one that has a plane's bits of a quad, in each byte from bit `at`. */
function loadBlock(shader: Shader, operand: number, format: PackedFormat, name: string, row: string, chunk: string) {
  const { rows, columns } = shader.operands[operand];
  const { planes } = packedLayout(format, rows, columns);
  const block = `${row} * ${columns / BLOCK_CODES} + ${chunk}`;
  const loads = planes.map(({ offset, width }) =>
    width >= 4
      ? range(width / 4).map(
          (part) =>
            `let ${name}_p${width}_${part} = ${shader.vector(operand, `(${block}) * ${width / 4} + ${part}`, offset)};`,
        )
      : range(width).map(
          (part) =>
            `let ${name}_p${width}_${part} = ${shader.word(operand, `(${block}) * ${width} + ${part}`, offset)};`,
        ),
  );
  const wordOf = (quad: number, width: number): { word: string; at: number } => {
    const index = quad % width;
    return {
      word: width >= 4 ? `${name}_p${width}_${index >> 2}.${"xyzw"[index & 3]}` : `${name}_p${width}_${index}`,
      at: quad - index,
    };
  };
  return { planes, loads, wordOf };
}

/** A block as eight `words` of four i8, and for each half a vec2 of `factors`: a weight is its x times the i8, plus its y. */
export function readBytes(
  shader: Shader,
  operand: number,
  row: string,
  chunk: string,
): { lines: Lines; words: string[]; factors: string[] } {
  const format = shader.operands[operand].format as PackedFormat;
  const { planes, loads, wordOf } = loadBlock(shader, operand, format, "bytes", row, chunk);
  const table = format.codeTable && codeTable(shader, operand, format.codeTable);
  const words = range(8).map((quad) => {
    const codes = planes
      .map(({ width, shift }) => {
        const { word, at } = wordOf(quad, width);
        return `(((${word} >> ${at}u) & ${(2 ** width - 1) * 0x01010101}u) << ${shift}u)`;
      })
      .join(" | ");
    if (table)
      return `pack4xI8(vec4<i32>(vec4(${range(4)
        .map((byte) => `${table}[extractBits(${codes}, ${8 * byte}u, 8u)]`)
        .join(", ")})))`;
    return format.bits === 8 ? `${codes} ^ 0x80808080u` : codes;
  });
  const offset = floatLiteral(table ? 0 : (format.bits === 8 ? 128 : 0) - (format.zeroPoint ?? 0));
  const scale = scaleFunction(shader, operand, format);
  return {
    lines: [
      loads,
      range(2).map((half) => `let bytes_s${half} = ${scale}(${row}, ${chunk} * ${BLOCK_CODES} + ${16 * half});`),
    ],
    words,
    factors: range(2).map((half) => `vec2(bytes_s${half}.x, bytes_s${half}.y + bytes_s${half}.x * ${offset})`),
  };
}

function packedChunk(
  shader: Shader,
  operand: number,
  format: PackedFormat,
  name: string,
  row: string,
  chunk: string,
): Chunk {
  const { planes, loads, wordOf } = loadBlock(shader, operand, format, name, row, chunk);
  const quads = range(8).map((quad) => {
    const levels = planes
      .map(({ width, shift }) => {
        const { word, at } = wordOf(quad, width);
        const bits = `((vec4(${word}) >> vec4(${range(4)
          .map((byte) => `${8 * byte + at}u`)
          .join(", ")})) & vec4(${2 ** width - 1}u))`;
        return shift === 0 ? bits : `(${bits} << vec4(${shift}u))`;
      })
      .join(" | ");
    if (!format.codeTable)
      return `let ${name}_${quad} = vec4<f32>(vec4<i32>(${levels})${format.zeroPoint ? ` - ${format.zeroPoint}` : ""});`;
    const table = codeTable(shader, operand, format.codeTable);
    const looked = [..."xyzw"].map((part) => `${table}[${name}_c${quad}.${part}]`);
    return [`let ${name}_c${quad} = ${levels};`, `let ${name}_${quad} = vec4(${looked.join(", ")});`];
  });
  const spanSize = Math.min(BLOCK_CODES, format.subGroupSize ?? format.groupSize);
  const spans = range(BLOCK_CODES / spanSize);
  const scale = scaleFunction(shader, operand, format);
  return {
    lines: [
      loads,
      spans.map((span) => `let ${name}_s${span} = ${scale}(${row}, ${chunk} * ${BLOCK_CODES} + ${span * spanSize});`),
      quads,
    ],
    spans: spans.map((span) => ({
      quads: range(spanSize / 4).map((quad) => `${name}_${(span * spanSize) / 4 + quad}`),
      scale: `${name}_s${span}.x`,
      bias: format.bias ? `${name}_s${span}.y` : undefined,
    })),
  };
}

/** For rows that are not whole chunks: four values one by one, and zeros past the row's end. */
function raggedQuad(shader: Shader, operand: number): string {
  const { columns } = shader.operands[operand];
  const name = `quad${operand}`;
  return shader.declare(
    name,
    () => code`
      fn ${name}(row: i32, column: i32) -> vec4<f32> {
        var values = vec4(0.0);
        for (var i = 0; i < min(4, ${columns} - column); i++) {
          values[i] = ${loadElement(shader, operand, `row * ${columns} + column + i`)};
        }
        return values;
      }`,
  );
}

/** Reads chunk number `chunk` of a row of a wide operand, into values whose names begin with `name`. */
export function readChunk(
  shader: Shader,
  operand: number,
  size: number,
  name: string,
  row: string,
  chunk: string,
): Chunk {
  const { format, columns } = shader.operands[operand];
  const quads = range(size / 4).map((quad) => `${name}_${quad}`);
  const dense = (lines: Lines): Chunk => ({ lines, spans: [{ quads }] });
  if (size === 4 || columns % size !== 0) {
    return dense(
      quads.map(
        (quad, index) => `let ${quad} = ${raggedQuad(shader, operand)}(${row}, ${chunk} * ${size} + ${4 * index});`,
      ),
    );
  }
  if (isPacked(format)) return packedChunk(shader, operand, format, name, row, chunk);

  const perVector = format === "f32" ? 4 : 8;
  const vector = (index: number): string =>
    shader.vector(operand, `${row} * ${columns / perVector} + ${chunk} * ${size / perVector} + ${index}`);
  if (format === "f32") return dense(quads.map((quad, index) => `let ${quad} = bitcast<vec4<f32>>(${vector(index)});`));
  const pair = (word: string): string =>
    format === "f16" ? `unpack2x16float(${word})` : `bitcast<vec2<f32>>(vec2(${word} << 16u, ${word} & 0xffff0000u))`;
  return dense(
    range(size / 8).map((index) => {
      const words = `${name}_v${index}`;
      return code`
        let ${words} = ${vector(index)};
        let ${quads[2 * index]} = vec4(${pair(`${words}.x`)}, ${pair(`${words}.y`)});
        let ${quads[2 * index + 1]} = vec4(${pair(`${words}.z`)}, ${pair(`${words}.w`)});`;
    }),
  );
}

/** Expressions for a chunk's values, with scale and bias applied. */
export function valuesOf({ spans }: Chunk): string[] {
  return spans.flatMap(({ quads, scale, bias }) =>
    quads.map((quad) => (scale ? `(${quad} * ${scale}${bias ? ` + ${bias}` : ""})` : quad)),
  );
}
