import { readFileSync } from "node:fs";
import { createRequire, Module } from "node:module";
import { parentPort, workerData } from "node:worker_threads";
import type * as XGrammar from "@mlc-ai/web-xgrammar";
import { Ajv2020, type ValidateFunction } from "ajv/dist/2020.js";
import { messageOf } from "../../host/errors.js";
import type { Mask } from "../../host/grammar.js";
import { BYTE_CHARACTERS } from "../../models/token-bytes.js";
import { Utf8Guard } from "./utf8.js";

/** The thread that holds the grammars of one vocabulary, since compiling one can take seconds. */

export type Task =
  | { readonly kind: "open"; readonly schema: string; readonly narrowed: string }
  | { readonly kind: "advance"; readonly token: number }
  | { readonly kind: "verify" | "close" };

export interface Outcome {
  readonly mask?: Mask;
  readonly error?: string;
}

const [KEPT_GRAMMARS, MOST_WHITESPACE] = [16, 1];

/** The package is a UMD script that calls itself an ES module, so Node loads it neither way. */
function loadLibrary(): typeof XGrammar {
  const path = createRequire(import.meta.url).resolve("@mlc-ai/web-xgrammar");
  const module = new Module(path) as Module & { _compile(source: string, name: string): void };
  module._compile(readFileSync(path, "utf8"), `${path}.cjs`);
  return module.exports;
}

// The library prints warnings to stdout, which is the caller's own.
console.log = () => {};

const vocabulary: Uint8Array[] = workerData;
/** A token past the vocabulary stands for the end, which a model may have no token for. */
const END = vocabulary.length;
const { TokenizerInfo, GrammarCompiler, GrammarMatcher } = loadLibrary();
const spellings = vocabulary.map((bytes) => Array.from(bytes, (byte) => BYTE_CHARACTERS[byte]).join(""));
const info = await TokenizerInfo.createTokenizerInfo([...spellings, ""], "byte_level", false, END + 1, [END]);
const compiler = await GrammarCompiler.createGrammarCompiler(info, false);
const guard = new Utf8Guard(vocabulary);
const compiled = new Map<string, { grammar: XGrammar.CompiledGrammar; validate: ValidateFunction }>();
const texts = new Map<number, { matcher: XGrammar.GrammarMatcher; validate: ValidateFunction; tokens: number[] }>();

async function open(id: number, schema: string, narrowed: string): Promise<void> {
  const entry = compiled.get(schema) ?? {
    // First, since its refusals are clearer.
    validate: new Ajv2020({ strict: false, validateFormats: false }).compile({
      ...JSON.parse(schema),
      $schema: undefined,
    }),
    grammar: await compiler.compileJSONSchema(narrowed, true, -1, undefined, false, MOST_WHITESPACE),
  };
  compiled.delete(schema);
  compiled.set(schema, entry);
  texts.set(id, {
    matcher: await GrammarMatcher.createGrammarMatcher(entry.grammar),
    validate: entry.validate,
    tokens: [],
  });
  for (const [key, { grammar }] of [...compiled].slice(0, -KEPT_GRAMMARS)) {
    grammar.dispose();
    compiled.delete(key);
  }
}

async function perform(id: number, task: Task): Promise<Outcome> {
  if (task.kind === "open") await open(id, task.schema, task.narrowed);
  const text = texts.get(id);
  if (!text) return {};
  const { matcher, validate, tokens } = text;
  if (task.kind === "close") {
    matcher.dispose();
    texts.delete(id);
    return {};
  }
  if (task.kind === "verify") {
    if (validate(JSON.parse(Buffer.concat(tokens.map((token) => vocabulary[token])).toString()))) return {};
    return { error: `the reply${validate.errors?.[0].instancePath} ${validate.errors?.[0].message}` };
  }
  if (task.kind === "advance") {
    tokens.push(task.token);
    if (!matcher.acceptToken(task.token)) return { error: `the token ${task.token} does not match it` };
  }
  const allowed = (await matcher.getNextTokenBitmask()).slice();
  const mayEnd = ((allowed[END >> 5] >> (END & 31)) & 1) === 1;
  allowed[END >> 5] &= ~(-1 << (END & 31));
  guard.restrict(allowed, tokens);
  return { mask: { allowed, mayEnd } };
}

let last = Promise.resolve();
parentPort?.on("message", ([id, task]: [number, Task]) => {
  last = last.then(async () =>
    parentPort?.postMessage(await perform(id, task).catch((error) => ({ error: messageOf(error) }))),
  );
});
