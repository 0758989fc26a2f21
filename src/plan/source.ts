import {
  Composer,
  type Document,
  isAlias,
  isMap,
  isNode,
  isScalar,
  isSeq,
  Lexer,
  LineCounter,
  Parser,
  visit,
} from "yaml";
import { messageOf } from "../host/errors.js";
import { blankJsonComments, quote } from "../host/text.js";
import { type Diagnostic, type Finding, fault, PlanError, pointer } from "./diagnostic.js";

export const MAX_PLAN_BYTES = 2 ** 20;
const MAX_DEPTH = 64;
export const UNNAMED_FILE = "<plan>";

/** Where a plan came from, for giving findings a position. */
export interface PlanSource {
  readonly file: string;
  locate(finding: Finding): Diagnostic;
}

function positioned(file: string, line: number, column: number, finding: Finding): Diagnostic {
  const { severity, code, message, hint } = finding;
  return { file, line, column, path: pointer(finding.path), severity, code, message, ...(hint ? { hint } : {}) };
}

/** The source of a plan that has no text: one built in code, or a file that could not be read. */
export function sourceWithoutText(file = UNNAMED_FILE): PlanSource {
  return { file, locate: (finding) => positioned(file, 1, 1, finding) };
}

/** The offset of the value at a finding's path; of its key if the value is a collection; else of the nearest parent. */
function offsetOf(document: Document, { path, atKey }: Finding): number {
  let node: unknown = document.contents;
  let offset = isNode(node) ? (node.range?.[0] ?? 0) : 0;
  for (const [depth, part] of path.entries()) {
    if (isAlias(node)) node = node.resolve(document);
    const pair = isMap(node) ? node.items.find(({ key }) => isScalar(key) && String(key.value) === part) : undefined;
    const child: unknown = isSeq(node) && typeof part === "number" ? node.items[part] : pair?.value;
    const wantsValue = !pair || (isScalar(child) && child.source !== "" && !(atKey && depth === path.length - 1));
    const anchor = wantsValue ? child : pair.key;
    if (!isNode(anchor) || !anchor.range) break;
    offset = anchor.range[0];
    node = child;
  }
  return offset;
}

function exceedsDepth(value: unknown, depth = 0): boolean {
  if (typeof value !== "object" || value === null) return false;
  return depth >= MAX_DEPTH || Object.values(value).some((inner) => exceedsDepth(inner, depth + 1));
}

/** Reads YAML or JSON text into plain data, and keeps the positions. Throws a `PlanError` if it is neither. */
export function parseSource(original: string, file = UNNAMED_FILE): { value: unknown; source: PlanSource } {
  const lines = new LineCounter();
  const at = (offset: number, finding: Finding): Diagnostic => {
    const { line, col } = lines.linePos(offset);
    return positioned(file, Math.max(line, 1), Math.max(col, 1), finding);
  };
  const refuse = (offset: number, code: string, message: string, hint?: string): PlanError =>
    new PlanError([at(offset, fault(code, [], message, hint))]);
  const tooDeep = (offset: number): PlanError =>
    refuse(offset, "too_deep", `the plan nests deeper than ${MAX_DEPTH} levels`);

  if (original.length > MAX_PLAN_BYTES) throw refuse(0, "too_large", "the plan is larger than 1 MiB");
  let text = original.replace(/^\uFEFF/, "").replace(/\r\n?/g, "\n");
  if (/^\s*(\{\s*("|\/[/*])|\/[/*])/.test(text)) text = blankJsonComments(text);

  // Fed token by token, so that deep nesting is refused before the recursive composer meets it.
  const parser = new Parser(lines.addNewLine);
  lines.addNewLine(0);
  const tokens = [];
  for (const lexeme of new Lexer().lex(text)) {
    tokens.push(...parser.next(lexeme));
    if (parser.stack.length > MAX_DEPTH + 2) throw tooDeep(parser.offset);
  }
  tokens.push(...parser.end());

  // The library's own check for repeated keys is quadratic, and does not name the key.
  const composer = new Composer({ merge: true, uniqueKeys: false, stringKeys: false, logLevel: "error" });
  const documents = [...composer.compose(tokens)].filter(
    ({ contents, errors }) =>
      errors.length > 0 || !(contents === null || (isScalar(contents) && contents.source === "")),
  );
  if (documents.length === 0)
    throw refuse(0, "empty_file", "the plan is empty", "a plan needs schema_version and device");
  const [document, second] = documents;
  const problems = [...document.errors, ...document.warnings].map((problem) =>
    at(problem.pos[0], fault("syntax", [], problem.message.split("\n")[0])),
  );
  if (second) problems.push(at(second.range[0], fault("several_documents", [], "a plan file holds one YAML document")));
  visit(document, {
    Map(_, map) {
      const seen = new Set<string>();
      for (const { key } of map.items) {
        if (!isScalar(key) || typeof key.value === "symbol") continue;
        const name = String(key.value);
        if (seen.has(name))
          problems.push(at(key.range?.[0] ?? 0, fault("repeated_key", [], `the key ${quote(name)} is repeated`)));
        seen.add(name);
      }
    },
  });
  if (problems.length > 0) throw new PlanError(problems);

  let value: unknown;
  try {
    value = document.toJS({ maxAliasCount: 100 });
  } catch (error) {
    throw refuse(0, "syntax", `the plan's aliases cannot be expanded: ${messageOf(error)}`);
  }
  // Aliases can nest deeper than the text does, or form a cycle.
  if (exceedsDepth(value)) throw tooDeep(0);
  return { value, source: { file, locate: (finding) => at(offsetOf(document, finding), finding) } };
}
