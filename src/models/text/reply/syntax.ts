import { ALL, and, containing, exactly, not, or } from "../grammar/language.js";
import {
  BARE_KEY,
  JSON_NOTATION,
  type Members,
  membersRule,
  type Notation,
  PYTHON_NOTATION,
  spaced,
  valueRule,
} from "../grammar/notation.js";
import { matching } from "../grammar/pattern.js";
import { type Data, type Entries, Reader } from "../grammar/reader.js";
import {
  both,
  choice,
  freeText,
  GAP,
  lazy,
  literal,
  NOTHING,
  optional,
  type Rule,
  sequence,
} from "../grammar/rules.js";
import { isString, type Values } from "../grammar/shapes.js";
import { type Spelling, stringRule } from "../grammar/strings.js";
import { fromBareText } from "./arguments.js";

/** The parts that formats of tool calls are made of. Each can read what a model wrote, and can hold a model to writing it. */

export interface CallableTool {
  readonly name: string;
  parameters(): Values;
}

/** A call that is being read. */
export interface Draft {
  readonly tools: readonly CallableTool[];
  tool?: CallableTool;
  arguments?: Entries;
}

export interface Syntax {
  /** The markers in it, which may be special tokens. */
  readonly texts: readonly string[];
  read(reader: Reader, call: Draft): void;
  rule(tool: CallableTool): Rule;
}

/** One of these texts. With "" last, it may be missing. */
export function mark(...texts: string[]): Syntax {
  return {
    texts,
    read: (reader) => void (texts.some((text) => text === "" || reader.takes(text)) || reader.fail()),
    rule: () => choice(...texts.map((text) => (text === "" ? NOTHING : sequence(GAP, literal(text))))),
  };
}

/** A mark that may be left out or cut short, since the call before it is whole anyway. */
export const closing = (text: string): Syntax => ({
  ...mark(text),
  read(reader) {
    if (reader.takes(text)) return;
    if (text.startsWith(reader.text.slice(reader.at).trimStart())) reader.at = reader.text.length;
  },
});

export const NAME: Syntax = {
  texts: [],
  read(reader, call) {
    call.tool =
      call.tools.toSorted((a, b) => b.name.length - a.name.length).find(({ name }) => reader.takes(name)) ??
      reader.fail();
  },
  rule: ({ name }) => sequence(optional(literal(" ")), literal(name)),
};

/** An id of the model's own, after this marker. planrun makes another. */
export const idAfter = (marker: string): Syntax => ({
  texts: [marker],
  read: (reader) => void (reader.takes(marker) && reader.match(/\w*/y)),
  rule: () => optional(stringRule({ term: matching("^\\w{1,32}$") }, { open: marker, close: "", bare: ALL })),
});

const entriesOf = (data: Data | undefined, reader: Reader): Entries => (data instanceof Map ? data : reader.fail());
const objectsOf = ({ parameters }: CallableTool): Values => ({
  shapes: parameters().shapes.filter(({ type }) => type === "object"),
  isKnown: true,
});

/** The arguments as one object. */
export const objectIn = (notation: Notation): Syntax => ({
  texts: notation.strings.map(({ open }) => open),
  read(reader, call) {
    call.arguments = entriesOf(reader.value(), reader);
  },
  rule: (tool) =>
    sequence(
      GAP,
      lazy(() => valueRule(objectsOf(tool), notation)),
    ),
});

const membersOf = (tool: CallableTool, members: Members): Rule =>
  lazy(() =>
    choice(
      ...tool.parameters().shapes.flatMap((shape) => (shape.type === "object" ? membersRule(shape, members) : [])),
    ),
  );

/** `(a=1, b="c")` */
export const KEYWORD_ARGUMENTS: Syntax = {
  texts: [],
  read(reader, call) {
    reader.expect("(");
    call.arguments = reader.entries("=", ")");
  },
  rule(tool) {
    const value = (values: Values): Rule => sequence(spaced("="), valueRule(values, PYTHON_NOTATION));
    return sequence(literal("("), membersOf(tool, { keys: [BARE_KEY], value, between: spaced(",") }), literal(")"));
  },
};

type Tags = readonly [open: string, close: string];

/** Each argument's key and value stand between tags, and a string is bare. With `isPadded`, a value may have a line to itself. */
export function tagged([keyOpen, keyClose]: Tags, [open, close]: Tags, isPadded: boolean): Syntax {
  const inside = not(containing(close));
  // A line break at either end is padding, so a text that has its own there must be padded.
  const padded = (before: string, after: string): Spelling => ({
    open: before,
    close: after + close,
    bare: and([inside, before ? ALL : not(matching("^\\n")), after ? ALL : not(matching("\\n$"))]),
  });
  const spellings: Spelling[] = isPadded
    ? ["\n", ""].flatMap((before) => [padded(before, "\n"), padded(before, "")])
    : [{ open: "", close, bare: inside }];
  const value = ({ shapes }: Values): Rule => {
    const texts = or(
      shapes.flatMap((shape) =>
        shape.type === "literal" && typeof shape.value === "string" ? exactly(shape.value) : [],
      ),
    );
    const strings = [{ term: texts }, ...shapes.filter((shape) => shape.type === "string")];
    const others = shapes.filter((shape) => !isString(shape));
    const data = valueRule({ shapes: others, isKnown: true }, PYTHON_NOTATION);
    // Where a bare string may stand, the first closing tag ends the value. A quoted string can still hold one, with an escape.
    const unmistakable = shapes.some(isString) ? both(data, freeText([close])) : data;
    const written = choice(
      ...strings.flatMap((own) => spellings.map((spelling) => stringRule(own, spelling))),
      ...(others.length > 0 ? [sequence(GAP, unmistakable, GAP, literal(close))] : []),
    );
    return open ? sequence(GAP, literal(open), written) : written;
  };
  /** A list or an object, whose quoted strings may hold the closing tag. */
  const structured = (reader: Reader): Data | undefined =>
    reader.attempt(() => {
      const data = reader.value();
      return (Array.isArray(data) || data instanceof Map) && reader.takes(close) ? data : reader.fail();
    });
  const bare = (reader: Reader, values: Values): Data =>
    fromBareText(isPadded ? reader.until(close).replace(/^\n|\n$/g, "") : reader.until(close), values);
  return {
    texts: [keyOpen, keyClose, open, close],
    read(reader, call) {
      const shape = call.tool?.parameters().shapes.find((own) => own.type === "object");
      call.arguments = new Map();
      while (reader.takes(keyOpen)) {
        const key = reader.until(keyClose).trim();
        if (open) reader.expect(open);
        const values = shape?.valuesOf(key) ?? { shapes: [], isKnown: true };
        const data = values.shapes.some(isString) ? undefined : structured(reader);
        call.arguments.set(key, data ?? bare(reader, values));
      }
    },
    rule: (tool) =>
      sequence(
        GAP,
        membersOf(tool, { keys: [{ open: keyOpen, close: keyClose, bare: BARE_KEY.bare }], value, between: GAP }),
      ),
  };
}

const ARGUMENT_KEYS = ["arguments", "parameters", "args"];

/** `{"name": …, "arguments": {…}}` */
export const CALL_OBJECT: Syntax = {
  texts: [],
  read(reader, call) {
    const outer = entriesOf(reader.value(), reader);
    const entries = outer.has("name") ? outer : entriesOf(outer.get("function"), reader);
    const key = ARGUMENT_KEYS.find((own) => entries.has(own));
    // Arguments under some other key must not pass for none.
    if (!key && [...entries.keys()].some((own) => !["name", "id", "type"].includes(own))) reader.fail();
    const given = key ? (entries.get(key) ?? new Map()) : new Map();
    call.tool = call.tools.find(({ name }) => name === entries.get("name")) ?? reader.fail();
    call.arguments = entriesOf(typeof given === "string" ? Reader.whole(given) : given, reader);
  },
  rule(tool) {
    const member = (key: string, value: Rule): Rule => sequence(literal(`"${key}"`), spaced(":"), value);
    const given = lazy(() => valueRule(objectsOf(tool), JSON_NOTATION));
    const id = stringRule({ term: ALL, longest: 64 }, JSON_NOTATION.strings[0]);
    return sequence(
      spaced("{"),
      optional(member("type", literal('"function"')), spaced(",")),
      member("name", literal(JSON.stringify(tool.name))),
      spaced(","),
      choice(...ARGUMENT_KEYS.map((key) => member(key, given))),
      optional(spaced(","), member("id", id)),
      GAP,
      literal("}"),
    );
  },
};
