import { Template } from "@huggingface/jinja";
import { messageOf, PlanrunError } from "../host/errors.js";
import type { Tokenizer } from "./tokenizer.js";

export interface ChatMessage {
  readonly role: string;
  readonly content: string;
}

type Variables = Readonly<Record<string, unknown>>;

export function parseTemplate(source: string): Template {
  try {
    return new Template(source);
  } catch (error) {
    throw new PlanrunError("model_unsupported", `the chat template cannot be parsed: ${messageOf(error)}`);
  }
}

/** Turns messages into a prompt. Their text is data to the template, and is never itself read as one. */
export class ChatFormat {
  readonly #template: Template;
  readonly #tokenizer: Tokenizer;

  constructor(source: string, tokenizer: Tokenizer) {
    this.#tokenizer = tokenizer;
    this.#template = parseTemplate(source);
  }

  encode(messages: readonly ChatMessage[], variables: Variables = {}): number[] {
    const wellFormed = (message: ChatMessage): boolean =>
      typeof message?.role === "string" && typeof message.content === "string";
    if (!Array.isArray(messages) || messages.length === 0 || !messages.every(wellFormed)) {
      throw new PlanrunError("input_invalid", "messages must be a list of one or more { role, content }, both text");
    }
    try {
      const tokens = this.#tokenizer.encode(this.#render(messages, variables, true), false);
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

  #render(messages: readonly ChatMessage[], variables: Variables, open: boolean): string {
    return this.#template.render({
      ...this.#tokenizer.namedTokens,
      add_generation_prompt: open,
      ...variables,
      messages,
    });
  }
}
