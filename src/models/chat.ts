import { Template } from "@huggingface/jinja";
import { messageOf, PlanrunError } from "../host/errors.js";
import type { Tokenizer } from "./tokenizer.js";
import { PROBE_CALL, syntaxOf, type ToolSyntax } from "./tool-calls.js";

export interface ChatMessage {
  readonly role: string;
  readonly content: string;
}

type Variables = Readonly<Record<string, unknown>>;

function parseTemplate(source: string): Template {
  try {
    return new Template(source);
  } catch (error) {
    throw new PlanrunError("model_unsupported", `the chat template cannot be parsed: ${messageOf(error)}`);
  }
}

/** It throws if the template cannot be parsed. */
export function checkTemplate(source: string): void {
  parseTemplate(source);
}

/** Turns messages into a prompt. Their text is data to the template, and is never itself read as one. */
export class ChatFormat {
  readonly #template: Template;
  readonly #tokenizer: Tokenizer;

  constructor(source: string, tokenizer: Tokenizer) {
    this.#tokenizer = tokenizer;
    this.#template = parseTemplate(source);
  }

  /** `opening` starts the assistant's turn for it. */
  encode(messages: readonly ChatMessage[], variables: Variables = {}, opening = ""): number[] {
    const wellFormed = (message: ChatMessage): boolean =>
      typeof message?.role === "string" && typeof message.content === "string";
    if (!Array.isArray(messages) || messages.length === 0 || !messages.every(wellFormed)) {
      throw new PlanrunError("input_invalid", "messages must be a list of one or more { role, content }, both text");
    }
    try {
      const tokens = this.#tokenizer.encode(this.#render(messages, variables, true) + opening, false);
      const { chatStart } = this.#tokenizer;
      return chatStart === undefined || tokens[0] === chatStart ? tokens : [chatStart, ...tokens];
    } catch (error) {
      throw new PlanrunError("input_invalid", `the chat template refused the messages: ${messageOf(error)}`);
    }
  }

  /**
   * The special token that the template closes an assistant's turn with. Many checkpoints leave it out of their list of
   * end tokens, and would then go on to write the user's next turn.
   */
  endOfTurn(variables: Variables = {}): number | undefined {
    const marker = "planrunMarker";
    let text: string;
    try {
      text = this.#render(
        [
          { role: "user", content: "?" },
          { role: "assistant", content: marker },
        ],
        variables,
        false,
      );
    } catch {
      return undefined;
    }
    const after = text.split(marker)[1]?.trimStart() ?? "";
    const [first] = this.#tokenizer.encode(after, false);
    return first !== undefined && this.#tokenizer.isSpecial(first) ? first : undefined;
  }

  /** How the template writes a call. It gives nothing if the template does not show the model its tools, or writes no call. */
  toolSyntax(): ToolSyntax | undefined {
    const { name } = PROBE_CALL;
    const parameters = { type: "object", properties: { planrunKey: { type: "string", description: "?" } } };
    const variables = { tools: [{ type: "function", function: { name, description: "?", parameters } }] };
    const user = { role: "user", content: "?" };
    const assistant = {
      role: "assistant",
      content: "",
      tool_calls: [{ id: "planrun01", type: "function", function: PROBE_CALL }],
    };
    try {
      const [prompt, whole] = [
        this.#render([user], variables, true),
        this.#render([user, assistant], variables, false),
      ];
      let shared = 0;
      while (shared < prompt.length && prompt[shared] === whole[shared]) shared++;
      const visible = (text: string): string => this.#tokenizer.decode(this.#tokenizer.encode(text, false));
      // Some templates show a call only in their instructions.
      const usual = `<tool_call>\n${JSON.stringify(PROBE_CALL)}`;
      const syntax =
        syntaxOf(whole.slice(shared), visible) ?? syntaxOf(prompt.includes("<tool_call>") ? usual : "", visible);
      return prompt.includes(name) ? syntax : undefined;
    } catch {
      return undefined;
    }
  }

  #render(messages: readonly ChatMessage[], variables: Variables, open: boolean): string {
    return this.#template.render({
      ...this.#tokenizer.namedTokens,
      add_generation_prompt: open,
      ...variables,
      messages,
    });
  }
}
