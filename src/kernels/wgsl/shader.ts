import { code, indent, type Lines } from "../code.js";
import type { KernelDescription, Operand } from "../kernel.js";

export interface WgslKernel {
  /** Binding 0 is the run-time dims; the kernel's own follow in order. */
  readonly source: string;
  /** How many workgroups cover this many rows. They may be folded into any x by y grid that has at least as many. */
  workgroups(rows: number): number;
}

/** The workgroup memory that WebGPU guarantees. Generators shrink a geometry until it fits. */
export const WORKGROUP_BYTES = 16384;

export function floatLiteral(value: number): string {
  // Nine digits name an f32 exactly, but those of the largest round up past it, which WGSL refuses.
  const text =
    Math.abs(value) > 3.4028234e38 ? `${Math.sign(value) * 3.4028234e38}` : `${Number(value.toPrecision(9))}`;
  return value < 0 ? `(${text}f)` : `${text}f`;
}

/**
 * One WGSL module under construction. Every binding is an array of words, or of vectors of four, and values are cast
 * from those. So one binding can hold several formats, and f16 data needs no `shader-f16`.
 */
export class Shader {
  readonly operands: readonly Operand[];
  readonly #kernel: KernelDescription;
  readonly #wide: ReadonlySet<number>;
  readonly #declarations = new Map<string, Lines>();
  readonly #extensions = new Set<string>();

  /** `wideOperands` are read 16 bytes at a time. They are never written, since a write to a vector's part may race. */
  constructor(kernel: KernelDescription, wideOperands: readonly number[] = []) {
    this.#kernel = kernel;
    this.operands = kernel.operands;
    this.#wide = new Set(wideOperands.map((operand) => kernel.operands[operand].binding));
  }

  /** With `subgroups`, the main function also sees `subgroup`, which is their size. */
  enable(extension: "f16" | "subgroups"): void {
    this.#extensions.add(extension);
  }

  has(extension: "f16" | "subgroups"): boolean {
    return this.#extensions.has(extension);
  }

  /** Adds a function or variable to the module, unless it is there already. */
  declare(name: string, lines: () => Lines): string {
    if (!this.#declarations.has(name)) this.#declarations.set(name, lines());
    return name;
  }

  /** The u32 at `index`, in the array that starts `offset` bytes into an operand. */
  word(operand: number, index: string, offset = 0): string {
    const { binding } = this.operands[operand];
    const at = this.#indexOf(operand, index, offset, 4);
    if (!this.#wide.has(binding)) return `buffer${binding}[${at}]`;
    const name = `word${binding}`;
    return `${this.declare(name, () => `fn ${name}(index: i32) -> u32 { return buffer${binding}[index >> 2][index & 3]; }`)}(${at})`;
  }

  /** The vec4<u32> at `index`, likewise. */
  vector(operand: number, index: string, offset = 0): string {
    return `buffer${this.operands[operand].binding}[${this.#indexOf(operand, index, offset, 16)}]`;
  }

  #indexOf(operand: number, index: string, offset: number, unitBytes: number): string {
    const { offset: start, stride } = this.operands[operand];
    const at = start + offset === 0 ? index : `${(start + offset) / unitBytes} + ${index}`;
    return stride ? `expert * ${stride / unitBytes} + ${at}` : at;
  }

  /** `body` sees `group` (the workgroup's number), `thread` (within it) and `rows`. */
  finish(header: Lines, workgroup: number, body: Lines, workgroups: WgslKernel["workgroups"]): WgslKernel {
    const { name, writable, rows } = this.#kernel;
    const bindings = writable.map((isWritable, binding) => {
      const type = this.#wide.has(binding) ? "vec4<u32>" : "u32";
      return `@group(0) @binding(${binding + 1}) var<storage, ${isWritable ? "read_write" : "read"}> buffer${binding}: array<${type}>;`;
    });
    const source = code`
      // ${name}
      ${header}
      ${[...this.#extensions].map((extension) => `enable ${extension};`)}
      @group(0) @binding(0) var<uniform> dims: vec4<i32>;
      ${bindings}
      ${[...this.#declarations.values()]}
      @compute @workgroup_size(${workgroup})
      fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
              ${this.has("subgroups") && "@builtin(subgroup_size) subgroup: u32,"}
              @builtin(local_invocation_index) local: u32) {
        let group = i32(id.y * grid.x + id.x);
        let thread = i32(local);
        let rows = ${rows.runtime ? `dims[${rows.runtime.dim}] * ${rows.runtime.factor}` : rows.bound};
        ${body}
      }`;
    return { source: indent(source, "{", "}"), workgroups };
  }
}
