import { PlanrunError } from "../../host/errors.js";
import type { Host } from "../../host/host.js";
import { quote } from "../../host/text.js";
import { ChatFormat, type ChatMessage } from "../../models/chat.js";
import type { Model } from "../../models/model.js";
import type { Tokenizer } from "../../models/tokenizer.js";
import { type ExecutionPlan, internalsOf } from "../../plan/execution-plan.js";
import { contextTokensOf } from "../../planner/bounds.js";
import { statedChatTemplate } from "../../validate/model.js";
import { Constraint } from "./constraint.js";
import type { Job } from "./generate.js";
import { type GenerateOptions, resolveSettings } from "./settings.js";
import { TextStream } from "./text-stream.js";

export type Prompt = string | ArrayLike<number>;

export type Request =
  { readonly prompt: Prompt } | { readonly messages: readonly ChatMessage[]; readonly opening?: string };

/** No real token is longer, so a longer text is refused without the cost of tokenizing it. */
const MAX_CHARACTERS_PER_TOKEN = 256;

/** The text side of a model: it checks a request and makes a job of it, with no device involved. */
export class Prompter {
  readonly contextTokens: number;
  readonly #plan: ExecutionPlan;
  readonly #model: Model;
  readonly #tokenizer: Tokenizer | undefined;
  readonly #template: string | undefined;
  #format: ChatFormat | undefined;

  private constructor(
    plan: ExecutionPlan,
    model: Model,
    tokenizer: Tokenizer | undefined,
    template: string | undefined,
  ) {
    this.contextTokens = contextTokensOf(internalsOf(plan).data, model.graph);
    this.#plan = plan;
    this.#model = model;
    this.#tokenizer = tokenizer;
    this.#template = template;
  }

  static async create(host: Host, plan: ExecutionPlan, model: Model): Promise<Prompter> {
    const tokenizer = await model.readTokenizer();
    return new Prompter(plan, model, tokenizer, statedChatTemplate(host, plan) ?? tokenizer?.chatTemplate);
  }

  get vocabularySize(): number {
    return this.#model.graph.vocabularySize;
  }

  get hasTokenizer(): boolean {
    return this.#tokenizer !== undefined;
  }

  get statedMaxTokens(): number | undefined {
    return internalsOf(this.#plan).data.generation.max_tokens;
  }

  bytesOf(token: number): Uint8Array {
    return this.#tokenizer?.bytesOf(token) ?? new Uint8Array();
  }

  /** The caller closes it. */
  async constraintFor(
    host: Host,
    { options, endTokens }: Pick<Job, "options" | "endTokens">,
  ): Promise<Constraint | undefined> {
    return (
      options.jsonSchema && Constraint.open(host, this.#tokenizer, this.vocabularySize, options.jsonSchema, endTokens)
    );
  }

  countTokens(input: string | readonly ChatMessage[]): number {
    if (typeof input === "string") return this.#needTokenizer("text").encode(input, true).length;
    return this.chatFormat().encode(input, internalsOf(this.#plan).data.generation.template_variables).length;
  }

  chatFormat(): ChatFormat {
    const tokenizer = this.#needTokenizer("chat");
    if (this.#template === undefined) {
      throw new PlanrunError("input_invalid", `${this.#model.files.label} has no chat template`, {
        hint: "give it a plain prompt, or set generation.chat_template in the plan",
      });
    }
    this.#format ??= new ChatFormat(this.#template, tokenizer);
    return this.#format;
  }

  prepare(request: Request, options: GenerateOptions): Omit<Job, "checkpoint"> {
    const { defaults } = this.#model;
    const tokenizer = this.#tokenizer;
    const settings = resolveSettings(options, internalsOf(this.#plan).data.generation, defaults);
    if (settings.stop.length > 0) this.#needTokenizer("a stop string");
    const ends: (number | undefined)[] = [...defaults.endTokens, ...(tokenizer?.endTokens ?? [])];

    let prompt: number[];
    if ("messages" in request) {
      if (Array.isArray(request.messages))
        this.#checkLength(request.messages.reduce((sum, message) => sum + (message?.content?.length ?? 0), 0));
      prompt = this.chatFormat().encode(request.messages, settings.templateVariables, request.opening);
      ends.push(this.chatFormat().endOfTurn(settings.templateVariables));
    } else if (typeof request.prompt === "string") {
      this.#checkLength(request.prompt.length);
      prompt = this.#needTokenizer("a text prompt").encode(request.prompt, true);
    } else prompt = Array.from(request.prompt ?? []);
    this.#checkPrompt(prompt);

    return {
      prompt,
      settings,
      options,
      room: Math.min(settings.maxTokens, this.contextTokens - prompt.length),
      endTokens: new Set(options.ignoreEos ? [] : ends.filter((token) => token !== undefined)),
      text: new TextStream(
        (tokens) => tokenizer?.decode(tokens) ?? "",
        settings.stop,
        "messages" in request ? [] : prompt,
      ),
    };
  }

  #needTokenizer(purpose: string): Tokenizer {
    if (this.#tokenizer) return this.#tokenizer;
    throw new PlanrunError(
      "input_invalid",
      `${purpose} needs a tokenizer, and ${this.#model.files.label} has no ${this.#model.otherFiles.length > 0 ? "tokenizer.json" : "vocabulary"}`,
      {
        hint: "token ids can be given without one",
      },
    );
  }

  #checkLength(characters: number): void {
    if (characters > this.contextTokens * MAX_CHARACTERS_PER_TOKEN) throw this.#tooLong(`${characters} characters`);
  }

  #checkPrompt(prompt: readonly number[]): void {
    const { vocabularySize } = this;
    if (prompt.length === 0) throw new PlanrunError("input_invalid", "the prompt is empty");
    if (prompt.length >= this.contextTokens) throw this.#tooLong(`${prompt.length} tokens`);
    const index = prompt.findIndex((token) => !(Number.isInteger(token) && token >= 0 && token < vocabularySize));
    if (index < 0) return;
    const range = `the vocabulary has ${vocabularySize} tokens, 0 to ${vocabularySize - 1}`;
    const message = `token id ${quote(prompt[index])} at position ${index} is out of range: ${range}`;
    throw new PlanrunError("input_invalid", message);
  }

  #tooLong(size: string): PlanrunError {
    const most = this.#model.graph.contextTokens;
    return new PlanrunError(
      "context_exceeded",
      `the prompt has ${size}, and the context of ${this.contextTokens} tokens must hold it and the reply`,
      {
        hint:
          most > this.contextTokens
            ? `shorten it, or raise limits.context_tokens (up to ${most} for this model)`
            : "shorten it",
      },
    );
  }
}
