import { Ajv2020 } from "ajv/dist/2020.js";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { ChatTemplate } from "../../src/models/text/chat-template.js";
import { CALL_FORMATS } from "../../src/models/text/reply/call-formats.js";
import { replyRule } from "../../src/models/text/reply/grammar.js";
import { ReplyParser } from "../../src/models/text/reply/parser.js";
import { toolSupportOf } from "../../src/models/text/tool-support.js";
import { runs } from "../support/effort.js";
import { accepts, randomFrom, walk } from "../support/grammar.js";

const each = (call) => `{% for c in m.tool_calls %}{% set f = c.function %}${call}{% endfor %}`;
const pairs = (pair) => `{% for k, v in f.arguments.items() %}${pair}{% endfor %}`;
const LIST = '[{{ m.tool_calls | map(attribute="function") | map("tojson") | join(", ") }}]';
const XML = `<function={{ f.name }}>\n${pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")}</function>\n`;
const GEMMA_VALUE = `{% macro g(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}{% for k, x in v.items() %}{{ k }}:{{ g(x) }}{{ "," if not loop.last }}{% endfor %}}
{%- elif v is iterable %}[{% for x in v %}{{ g(x) }}{{ "," if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}`;

/** How a template of each format writes a message's calls, and its reasoning format. */
const WRITTEN = [
  [{ format: "hermes" }, each("<tool_call>\n{{ f | tojson }}\n</tool_call>")],
  [{ format: "hermes", tags: ["<|act|>", "<|done|>"] }, each("<|act|>{{ f | tojson }}<|done|>")],
  [{ format: "qwen_xml" }, each(`<tool_call>\n${XML}</tool_call>`)],
  [{ format: "qwen_xml", tags: ["<my:call>", "</my:call>"] }, each(`<my:call>\n${XML}</my:call>`), "seed"],
  [
    { format: "glm" },
    each(
      `<tool_call>{{ f.name }}${pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>")}</tool_call>`,
    ),
  ],
  [{ format: "function_json" }, each("<function={{ f.name }}>{{ f.arguments | tojson }}</function>")],
  [{ format: "mistral" }, each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), "mistral"],
  [{ format: "mistral" }, each("[TOOL_CALLS]{{ f.name }}[CALL_ID]abcdefghi[ARGS]{{ f.arguments | tojson }}")],
  [{ format: "json_list" }, `[TOOL_CALLS]${LIST}`],
  [{ format: "json_list", tags: ["<CALLS>", "</CALLS>"] }, `<CALLS>${LIST}</CALLS>`],
  [{ format: "gemma4" }, GEMMA_VALUE + each("<|tool_call>call:{{ f.name }}{{ g(f.arguments) }}<tool_call|>"), "gemma4"],
  [
    { format: "harmony" },
    each("<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>{{ f.arguments | tojson }}"),
    "harmony",
  ],
  [
    { format: "harmony" },
    each(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"),
    "harmony",
  ],
  [
    { format: "lfm" },
    `<|tool_call_start|>[${each(`{{ f.name }}(${pairs('{{ k }}={{ v | tojson if v is string else v }}{{ ", " if not loop.last }}')}){{ ", " if not loop.last }}`)}]<|tool_call_end|>`,
  ],
  [{ format: "llama3" }, each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')],
];

const THOUGHTS = {
  think: (text) => `<think>\n${text}\n</think>\n\n`,
  seed: (text) => `<seed:think>${text}</seed:think>`,
  mistral: (text) => `[THINK]${text}[/THINK]`,
  gemma4: (text) => `<|channel>thought\n${text}<channel|>`,
  harmony: (text) => `<|channel|>analysis<|message|>${text}<|end|><|start|>assistant`,
};

const parameters = {
  type: "object",
  properties: {
    text: { type: "string" },
    note: { anyOf: [{ type: "string", pattern: "^\\d+$" }, { type: "null" }] },
    count: { type: "number", minimum: 0 },
    mist: { type: "boolean" },
    bed: { enum: ["north", "1"] },
    near: {
      type: "object",
      properties: { at: { type: "array", items: { type: ["string", "integer"] }, maxItems: 2 } },
      additionalProperties: false,
    },
  },
  required: ["text"],
  additionalProperties: false,
};
const TOOLS = [
  { name: "find", parameters, strict: true },
  { name: "find_all", strict: true },
];
const text = fc.string({
  unit: fc.constantFrom("a", "1", " ", "\n", '"', "'", "\\", "}", ">", "<", "é", "😀", "true", ","),
  maxLength: 6,
});
const given = fc.record(
  {
    text,
    note: fc.constantFrom("4071", null),
    count: fc.constantFrom(0, 0.25, 12),
    mist: fc.boolean(),
    bed: fc.constantFrom("north", "1"),
    near: fc.record({ at: fc.array(fc.oneof(text, fc.integer()), { maxLength: 2 }) }),
  },
  { requiredKeys: ["text"] },
);
const calls = fc.array(
  fc.oneof(
    given.map((own) => ({ name: "find", arguments: own })),
    fc.constant({ name: "find_all", arguments: {} }),
  ),
  { minLength: 1, maxLength: 3 },
);

function parse(form, pieces, hasEnded = true) {
  const parser = new ReplyParser(form);
  const parts = [...pieces.map((piece) => parser.push(piece)), parser.finish(hasEnded)];
  const [said, reasoning] = ["text", "reasoning"].map((part) => parts.map((own) => own[part]).join(""));
  return { text: said, reasoning, calls: parts.at(-1).calls };
}

const formOf = (style, format = "think", more = {}) => ({
  reasoning: { format, state: "optional" },
  calls: { ...style, tools: TOOLS, required: false, parallel: true, ...more },
});
const asJson = (own) => own.map((call) => ({ name: call.name, arguments: JSON.stringify(call.arguments) }));

it("has a case for every format", () =>
  expect(new Set(WRITTEN.map(([{ format }]) => format))).toEqual(new Set(Object.keys(CALL_FORMATS))));

describe.each(WRITTEN.map(([style, source, reasoning = "think"]) => ({ style, source, reasoning })))(
  "the format $style",
  ({ style, source, reasoning }) => {
    const template = new ChatTemplate(
      {
        template: `{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}${source}{% else %}{{ m.content }}{% endif %}{% endfor %}`,
      },
      {},
    );
    const rendered = (own) => template.render([{ tool_calls: own.map((call) => ({ function: call })) }], {}, false);
    const form = formOf(style, reasoning);
    const options = { seed: 22, numRuns: runs(40, 400) };

    it("is found from its template", () =>
      expect(toolSupportOf(template, [])).toMatchObject({ style, showsTools: true, writesCalls: true }));

    it("parses a rendered call back to itself, and not one that reasoning drafts; and its grammar allows both", () =>
      fc.assert(
        fc.property(calls, calls, (draft, real) => {
          const thought = rendered(draft).trim();
          const reply = THOUGHTS[reasoning](thought) + rendered(real);
          expect(parse(form, [reply])).toEqual({ text: "", reasoning: thought, calls: asJson(real) });
          expect(accepts(replyRule(form), reply), reply).toBe(true);
        }),
        options,
      ));

    it("streams what it gives whole, wherever a reply is cut or broken off", () =>
      fc.assert(
        fc.property(
          calls,
          text,
          fc.nat(400),
          fc.array(fc.integer({ min: 1, max: 9 }), { minLength: 1 }),
          fc.boolean(),
          (own, said, end, sizes, thinks) => {
            const reply = `${thinks ? THOUGHTS[reasoning](said) : ""}${said}${rendered(own)}${said}`.slice(0, end);
            const pieces = [];
            for (let at = 0; at < reply.length; at += pieces.at(-1).length)
              pieces.push(reply.slice(at, at + sizes[pieces.length % sizes.length]));
            expect(parse(form, pieces)).toEqual(parse(form, [reply]));
          },
        ),
        options,
      ));

    it("keeps a number's digits, and a call that is cut or unknown as text", () => {
      const reply = rendered([{ name: "find", arguments: { count: 77, text: "a" } }]);
      expect(parse(form, [reply.replace("77", "1234567890123456789.10")]).calls[0].arguments).toBe(
        '{"count":1234567890123456789.10,"text":"a"}',
      );
      for (const broken of [
        reply.slice(0, reply.indexOf("77") + 1),
        reply.replace("find", "lose"),
        reply.replace("find", "finder"),
      ])
        expect(parse(form, [broken])).toEqual({ text: broken, reasoning: "", calls: [] });
    });

    it("gives a call that is cut in its last tag as that call alone, or as text alone", () => {
      const reply = rendered([{ name: "find", arguments: { text: "a" } }]).trimEnd();
      const { text: said, calls: made } = parse(form, [reply.slice(0, -2)]);
      expect(said).toBe(made.length === 0 ? reply.slice(0, -2) : "");
    });

    it("holds a strict call to its schema", () => {
      expect(accepts(replyRule(form), rendered([{ name: "find", arguments: { text: "a", count: -1 } }]))).toBe(false);
      const forced = { calls: { ...form.calls, required: true, parallel: false } };
      const replies = Array.from(
        { length: runs(6, 60) },
        (_, seed) => walk(replyRule(forced), randomFrom(seed), 4000) ?? [],
      ).flat();
      const validate = new Ajv2020({ strict: false }).compile({ anyOf: [parameters, { maxProperties: 0 }] });
      for (const reply of replies) {
        const { text: said, calls: made } = parse(forced, [reply]);
        expect([said, made.length, made[0] && validate(JSON.parse(made[0].arguments))], reply).toEqual(["", 1, true]);
      }
      expect(replies.length).toBeGreaterThan(0);
    });
  },
);

it.each([
  ["glm", "</arg_value>", (value) => `<tool_call>f<arg_key>x</arg_key><arg_value>${value}</arg_value></tool_call>`],
  [
    "qwen_xml",
    "</parameter>",
    (value) => `<tool_call><function=f><parameter=x>\n${value}\n</parameter></function></tool_call>`,
  ],
])("in %s, a list may hold %s, which needs an escape only where a bare string may stand", (format, close, written) => {
  const plain = JSON.stringify([close]);
  const escaped = plain.replace(">", "\\u003e");
  for (const [type, allowed] of [
    ["array", [plain, escaped]],
    [["array", "string"], [escaped]],
  ]) {
    const tools = [{ name: "f", strict: true, parameters: { type: "object", properties: { x: { type } } } }];
    const form = { calls: { format, tools, required: true, parallel: false } };
    expect([plain, escaped].filter((value) => accepts(replyRule(form), written(value)))).toEqual(allowed);
    for (const value of allowed)
      expect(parse(form, [written(value)]).calls).toEqual([{ name: "f", arguments: `{"x":${plain}}` }]);
  }
});

const HERMES = formOf({ format: "hermes" });
const tagged = (json) => `<tool_call>${json}</tool_call>`;

it.each([
  ['{"arguments": {"text": 12, "count": "3", "mist": "true"}, "name": "find"}', '{"text":"12","count":3,"mist":true}'],
  ['{"name": "find", "arguments": "{\\"text\\": \\"a\\"}"}', '{"text":"a"}'],
  ["{'name': 'find', 'parameters': {'text': 'a', 'note': None,}}", '{"text":"a","note":null}'],
  ['{"name": "find", "arguments": {"text": "</tool_call>"}}', '{"text":"</tool_call>"}'],
  ['{"name": "find_all"}', "{}"],
  ['{"name": "find", "text": "a"}', undefined],
  ['{"name": "find", "arguments": "text=a"}', undefined],
])("reads %s as %s", (json, expected) => expect(parse(HERMES, [tagged(json)]).calls[0]?.arguments).toBe(expected));

it.each([
  [
    HERMES,
    ` Well.\n${tagged('{"name": "find_all"}')}\nDone. <tool`,
    { text: " Well.\n\nDone. <tool", calls: [{ name: "find_all" }] },
  ],
  [HERMES, "a <think>b</think> \n", { text: "a <think>b</think> \n", reasoning: "" }],
  [
    { reasoning: { format: "think", state: "open" } },
    "\nNo rain.\n</think>\n\nDry.",
    { text: "Dry.", reasoning: "No rain." },
  ],
  [{ reasoning: { format: "think", state: "open" } }, "Dry.", { text: "Dry." }],
  [HERMES, `<think>${tagged('{"name": "find_all"}')}`, { text: "", calls: [] }],
  [
    formOf({ format: "harmony" }, "harmony"),
    `${THOUGHTS.harmony("Hm.")}<|channel|>final<|message|>Dry.`,
    { text: "Dry.", reasoning: "Hm." },
  ],
])("splits reply %#", (form, reply, expected) => expect(parse(form, [...reply])).toMatchObject(expected));
