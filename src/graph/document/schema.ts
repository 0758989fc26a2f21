import { z } from "zod/v3";
import type { OpName } from "../ops/index.js";

export const GRAPH_VERSION = 1;

const name = z.string().min(1);
const count = z.number().int().min(0).max(Number.MAX_SAFE_INTEGER);
const dim = z.union([count, z.string()]);
const shape = z.array(dim).max(16);
const fixedShape = z.array(count).max(16);
const dtype = z.enum(["f32", "i32", "bool"]);
const axis = z.number().int();
const strict = <Shape extends z.ZodRawShape>(keys: Shape) => z.object(keys).strict();

/** An op as a document has it: the least and most operands, and its other keys, which are its attributes in snake case. */
export interface DocumentOp {
  readonly op: OpName;
  readonly arity: readonly [number, number];
  readonly keys: z.ZodRawShape;
}

function ops(
  names: readonly OpName[],
  arity: number | [number, number],
  keys: z.ZodRawShape = {},
): [string, DocumentOp][] {
  return names.map((op) => [op, { op, arity: typeof arity === "number" ? [arity, arity] : arity, keys }]);
}

const renamed = (written: string, [[, entry]]: [string, DocumentOp][]): [string, DocumentOp] => [written, entry];

/** The ops that a document may hold, besides `if` and `while`. */
export const DOCUMENT_OPS: ReadonlyMap<string, DocumentOp> = new Map([
  ...ops(["constant"], 0, {
    value: z.union([z.number(), z.array(z.number())]),
    shape: fixedShape.optional(),
    dtype: dtype.default("f32"),
  }),
  ...ops(["arange"], 0, { length: dim }),
  ...ops(["size"], 0, { dim, dtype: dtype.exclude(["bool"]).default("f32") }),
  ...ops(["neg", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "relu", "silu", "gelu"], 1),
  ...ops(["gelu_tanh", "softplus", "softmax", "log_softmax", "stop_gradient"], 1),
  ...ops(["add", "sub", "mul", "div", "minimum", "maximum", "less", "equal"], 2),
  ...ops(["matmul", "linear", "gather", "cross_entropy"], 2),
  ...ops(["where"], 3),
  ...ops(["cast"], 1, { dtype }),
  ...ops(["reshape", "broadcast"], 1, { shape }),
  ...ops(["transpose"], 1, { order: z.array(count) }),
  ...ops(["slice"], 1, { axis, start: dim, length: dim }),
  ...ops(["concat"], [1, 1024], { axis }),
  ...ops(["sum", "mean", "max", "min"], 1, {
    axes: z.array(axis).default([-1]),
    keep_dims: z.boolean().default(false),
  }),
  ...ops(["rms_norm"], 2, { epsilon: z.number().default(1e-6) }),
  ...ops(["layer_norm"], [2, 3], { epsilon: z.number().default(1e-5) }),
  renamed(
    "rope",
    ops(["rotary"], 1, {
      base: z.number().default(10_000),
      max_positions: count.default(4096),
      adjacent: z.boolean().default(false),
    }),
  ),
  renamed(
    "attention",
    ops(["dot_attention"], 3, {
      scale: z.number().optional(),
      causal: z.boolean().optional(),
      window: count.optional(),
    }),
  ),
]);

export interface DocumentNode {
  /** For `if` and `while`, one for each result. */
  readonly name: string | readonly string[];
  readonly op: string;
  /** Names, or numbers for constants. */
  readonly inputs?: readonly (string | number)[];
  readonly block?: string;
  readonly [attribute: string]: unknown;
}

/** A branch, or a loop's body. It may use the names around it. */
export interface DocumentScope {
  readonly nodes?: readonly DocumentNode[];
  readonly results: readonly string[];
}

export interface DocumentLoop extends DocumentScope {
  readonly state: readonly string[];
  readonly condition: string;
}

/** A graph as JSON. */
export interface GraphDocument {
  readonly graph_version: number;
  readonly inputs?: Readonly<
    Record<string, { readonly shape: readonly (number | string)[]; readonly dtype?: z.infer<typeof dtype> }>
  >;
  readonly params?: Readonly<
    Record<string, { readonly shape: readonly number[]; readonly dtype?: z.infer<typeof dtype> }>
  >;
  readonly nodes?: readonly DocumentNode[];
  readonly outputs: Readonly<Record<string, string>>;
}

function nodeOf(op: string, [least, most]: DocumentOp["arity"], keys: z.ZodRawShape) {
  const inputs = z
    .array(z.union([name, z.number()]))
    .min(least)
    .max(most);
  return strict({
    name,
    op: z.literal(op),
    inputs: least === 0 ? inputs.optional() : inputs,
    block: name.optional(),
    ...keys,
  });
}

const nodes: z.ZodTypeAny = z.lazy(() => nodeList).describe("In any order.");
const scope = { nodes: nodes.optional(), results: z.array(name) };
const names = { name: z.union([name, z.array(name)]) };

const nodeList = z.array(
  z.discriminatedUnion("op", [
    nodeOf("if", [1, 1], { ...names, if_true: strict(scope), if_false: strict(scope) }),
    nodeOf("while", [1, 1024], {
      ...names,
      max_iterations: count,
      body: strict({ state: z.array(name), condition: name, ...scope }),
    }),
    ...[...DOCUMENT_OPS].map(([written, { arity, keys }]) => nodeOf(written, arity, keys)),
  ]),
);

export const graphSchema = strict({
  $schema: z.string().optional(),
  graph_version: z.literal(GRAPH_VERSION),
  inputs: z
    .record(strict({ shape, dtype: dtype.optional() }))
    .optional()
    .describe("Given with each run. A string in a shape is a symbolic dim."),
  params: z
    .record(strict({ shape: fixedShape, dtype: dtype.optional() }))
    .optional()
    .describe("Given once."),
  nodes: nodes.optional(),
  outputs: z.record(name).describe("For each output, the name of its value."),
});
