import type { Axis, Projection, Weight } from "../graph/blocks.js";
import { formatShape, sameShape } from "../graph/dim.js";
import { type DenseFormat, elementBytes } from "../graph/format.js";
import type { LazyParam } from "../graph/param.js";
import { PlanrunError } from "../host/errors.js";
import { quote } from "../host/text.js";
import type { StoredTensor } from "./safetensors.js";

/** An axis of a weight: what it means, and its size by the config. */
export type Extent = readonly [axis: Axis, size: number];

export interface View {
  /** The checkpoint stores the matrix as [inputs, outputs]. */
  readonly transposed?: boolean;
  /** The weight is part `index` of `count` equal runs of outputs that the checkpoint stores together. */
  readonly part?: readonly [index: number, count: number];
}

const TRANSPOSE_BLOCK_BYTES = 2 ** 20;

/** Reads columns of a stored [depth, width] matrix as rows, a block of stored rows at a time. */
async function readTransposed(
  tensor: StoredTensor,
  size: number,
  firstColumn: number,
  count: number,
  target: Uint8Array,
): Promise<void> {
  const [depth, width] = tensor.shape;
  const Units = size === 2 ? Uint16Array : Uint32Array;
  const blockRows = Math.min(depth, Math.ceil(TRANSPOSE_BLOCK_BYTES / (width * size)));
  const block = new Units(blockRows * width);
  const result = new Units(target.buffer as ArrayBuffer, target.byteOffset, count * depth);
  for (let start = 0; start < depth; start += blockRows) {
    const rows = Math.min(blockRows, depth - start);
    await tensor.source.read(
      tensor.offset + start * width * size,
      new Uint8Array(block.buffer, 0, rows * width * size),
    );
    for (let column = 0; column < count; column++) {
      for (let row = 0; row < rows; row++)
        result[column * depth + start + row] = block[row * width + firstColumn + column];
    }
  }
}

/** A family takes its weights from here. Each is checked against the config, and becomes a lazy param. */
export class WeightCatalog {
  readonly params = new Map<string, LazyParam>();
  readonly #tensors: ReadonlyMap<string, StoredTensor>;

  constructor(tensors: ReadonlyMap<string, StoredTensor>) {
    this.#tensors = tensors;
  }

  has(name: string): boolean {
    return this.#tensors.has(name);
  }

  /** `prefix` if the checkpoint's names carry it. A base model's do not. */
  prefixInUse(prefix: string): string {
    return [...this.#tensors.keys()].some((name) => name.startsWith(prefix)) ? prefix : "";
  }

  take(
    name: string,
    extents: readonly Extent[],
    { transposed = false, part: [index, count] = [0, 1] }: View = {},
  ): Weight {
    const shape = extents.map(([, size]) => size);
    const whole = shape.with(0, shape[0] * count);
    const [tensor, format] = this.#find(name, transposed ? whole.toReversed() : whole);
    const size = elementBytes(format);
    const rowBytes = shape[shape.length - 1] * size;
    const firstStoredRow = index * (shape.length === 1 ? 1 : shape[0]);
    const read: LazyParam["read"] = (firstRow, rows, target) =>
      transposed
        ? readTransposed(tensor, size, firstStoredRow + firstRow, rows, target)
        : tensor.source.read(
            tensor.offset + (firstStoredRow + firstRow) * rowBytes,
            target.subarray(0, rows * rowBytes),
          );
    const paramName = count === 1 ? name : `${name}[${index}]`;
    this.params.set(paramName, { format, shape, read });
    return { name: paramName, shape, axes: extents.map(([axis]) => axis), format };
  }

  /** `name.weight`, and `name.bias` if the model has biases. */
  projection(name: string, outputs: Extent, inputs: Extent, biased: boolean, view: View = {}): Projection {
    const weight = this.take(`${name}.weight`, [outputs, inputs], view);
    return biased ? { weight, bias: this.take(`${name}.bias`, [outputs], { part: view.part }) } : { weight };
  }

  /** The embedding and the head. If they are tied, a checkpoint may hold either name, and the embedding's wins. */
  embeddingAndHead(embedding: string, head: string, extents: readonly Extent[], tied: boolean): [Weight, Weight] {
    const tokens = this.take(tied && !this.has(embedding) && this.has(head) ? head : embedding, extents);
    return [tokens, tied ? tokens : this.take(head, extents)];
  }

  #find(name: string, shape: readonly number[]): [StoredTensor, DenseFormat] {
    const tensor = this.#tensors.get(name);
    if (!tensor) throw new PlanrunError("model_corrupt", `the tensor ${quote(name)} is missing from the checkpoint`);
    const where = `the tensor ${quote(name)} in ${tensor.source.name}`;
    if (!tensor.format)
      throw new PlanrunError(
        "model_unsupported",
        `${where} is ${quote(tensor.dtype)}; planrun reads F32, F16 and BF16`,
      );
    if (!sameShape(tensor.shape, shape)) {
      throw new PlanrunError(
        "model_corrupt",
        `${where} has shape ${formatShape(tensor.shape)}, but config.json implies ${formatShape(shape)}`,
      );
    }
    return [tensor, tensor.format];
  }
}
