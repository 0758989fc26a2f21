import { describe, expect, it } from "vitest";
import { CallSplitter } from "../src/engine/tasks/generation/call-splitter.js";
import { ChatFormat } from "../src/models/text/chat.js";

/** A token is a character, but for one that is special. */
const tokenizer = {
  encode: (text) => [...text.replaceAll("[CALLS]", "\0")].map((character) => character.codePointAt(0)),
  decode: (tokens) => String.fromCodePoint(...tokens.filter(Boolean)),
  addedTokens: [],
  addedTokensIn: () => [],
};
const syntaxOf = (call, tools = "{{ tools | tojson }}") =>
  new ChatFormat(
    `${tools}{% for m in messages %}<{{ m.role }}>{% for c in m.tool_calls or [] %}${call}{% endfor %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}`,
    tokenizer,
  ).toolSyntax();

const TOOLS = [{ name: "find", parameters: { properties: { text: { type: "string" } } } }];
const CALL = { name: "find", arguments: { text: "12", count: 3, near: { a: '}"' } } };
const ARGUMENTS = JSON.stringify(CALL.arguments);

function split(syntax, text, size) {
  const splitter = new CallSplitter(syntax, TOOLS, false);
  const streamed = text.match(new RegExp(`.{1,${size}}`, "gs")).map((piece) => splitter.push(piece));
  const { content, calls } = splitter.finish();
  return { content: streamed.join("") + content, calls };
}

describe.each([
  [
    "JSON in tags",
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    `Let me see.\n${`<tool_call>\n${JSON.stringify(CALL)}\n</tool_call>`.repeat(2)}`,
    "Let me see.",
    2,
  ],
  [
    "bare JSON",
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
    `{"name": "find", "parameters": ${ARGUMENTS}}`,
    "",
    1,
  ],
  ["a list after a special token", "[CALLS] [{{ c.function | tojson }}]", ` ${JSON.stringify([CALL, CALL])}`, "", 2],
  [
    "tags for parameters",
    "<tool_call>\n<function={{ c.function.name }}>",
    'Well. <tool_call>\n<function=find>\n<parameter=text>\n12\n</parameter>\n<parameter=count>\n3\n</parameter>\n<parameter=near>\n{"a": "}\\""}\n</parameter>\n</function>\n</tool_call>',
    "Well.",
    1,
  ],
])("a template that writes %s", (_, written, reply, content, count) => {
  const syntax = syntaxOf(written);

  it.each([1, 4, 1000])("has its calls found in pieces of %i", (size) =>
    expect(split(syntax, reply, size)).toEqual({ content, calls: Array(count).fill(CALL) }),
  );

  it("loses no text that is not a whole call of a known tool", () => {
    for (const text of [reply.slice(0, -25), reply.replace("find", "lose"), "a <tool b {1} \n"])
      expect(split(syntax, text, 3)).toEqual({ content: text, calls: [] });
  });
});

it("a template that shows no tools, or no call, has no syntax", () =>
  expect([syntaxOf("{{ c.function | tojson }}", ""), syntaxOf("")]).toEqual([undefined, undefined]));
