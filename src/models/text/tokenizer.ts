import { PlanrunError } from "../../host/errors.js";
import type { ModelFiles } from "../../host/host.js";
import { decodeText, isRecord } from "../../host/text.js";
import type { GgufTokenizerSource } from "../gguf/tokenizer.js";
import { type Json, readJson } from "../json.js";

/** A token that is matched whole, before a text is cut into words. */
export interface AddedToken {
  readonly id: number;
  readonly text: string;
  readonly special: boolean;
}

/** For a text in which some control tokens have been escaped, so that they are encoded as the text that they spell. */
export interface Escaping {
  /** Is applied once the added tokens have been matched. */
  unescape(text: string): string;
  /** What plain text must not become, even in a vocabulary whose merges lead there. */
  readonly controls: ReadonlySet<number>;
}

export interface Tokenizer {
  /** With `framed`, adds what the tokenizer puts around a text, such as BOS. A chat template does that itself. */
  encode(text: string, framed: boolean, escaping?: Escaping): number[];
  /** The added tokens that `encode` would match, at a fraction of its cost. */
  addedTokensIn(text: string): number[];
  /** Leaves out special tokens, and the ids of a vocabulary that is padded beyond the tokenizer. */
  decode(tokens: readonly number[]): string;
  /** What a token adds to a text, which need not be whole characters. A special one adds nothing. */
  bytesOf(id: number): Uint8Array;
  isSpecial(id: number): boolean;
  /** Each token as its vocabulary spells it, by id. An id that is only padding has none. */
  spellings(): (string | undefined)[];
  /** Plain data from which `tokenizerFrom` makes another like it, as on another thread. */
  source(): TokenizerSource;
  readonly addedTokens: readonly AddedToken[];
  /** Tokens that end a reply, beyond those that the model's config lists. */
  readonly endTokens: readonly number[];
  /** The token that a chat must start with, whether or not its template writes it. */
  readonly chatStart?: number;
  /** `bos_token` and its like, which templates use. */
  readonly namedTokens: Readonly<Record<string, string>>;
  readonly chatTemplate: string | undefined;
}

export interface JsonTokenizerSource extends Pick<Tokenizer, "namedTokens" | "chatTemplate"> {
  readonly kind: "json";
  /** The bytes of tokenizer.json. */
  readonly definition: Uint8Array;
}

export type TokenizerSource = JsonTokenizerSource | GgufTokenizerSource;

export async function tokenizerFrom(source: TokenizerSource): Promise<Tokenizer> {
  return source.kind === "json"
    ? (await import("./json/tokenizer.js")).jsonTokenizer(source)
    : (await import("../gguf/tokenizer.js")).ggufTokenizerFrom(source);
}

/** The id of a spelling, among the tokens that plain text may become. */
export type Lookup = (spelling: string) => number | undefined;

export function lookupIn(ids: ReadonlyMap<string, number>, escaping: Escaping | undefined): Lookup {
  return (spelling) => {
    const id = ids.get(spelling);
    return id !== undefined && escaping?.controls.has(id) ? undefined : id;
  };
}

export const noTokenFor = (): PlanrunError =>
  new PlanrunError("input_invalid", "the text has a character that the tokenizer has no token for");

/** A lone surrogate has no UTF-8, and is read as the replacement character. */
export const wellFormed = (text: string): string => text.replace(/\p{Surrogate}/gu, "\uFFFD");

export const TOKENIZER_FILES = [
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "chat_template.json",
];

function namedTokensOf(config: Json): Record<string, string> {
  return Object.fromEntries(
    Object.entries(config).flatMap(([key, value]) => {
      const content = isRecord(value) ? value.content : value;
      return key.endsWith("_token") && typeof content === "string" ? [[key, content]] : [];
    }),
  );
}

/** A template file is read with Python's newline handling, so one checked out with CRLF gives the same prompt. */
export function templateText(name: string, bytes: Uint8Array): string {
  try {
    return decodeText(bytes).replace(/\r\n?/g, "\n");
  } catch {
    throw new PlanrunError("model_corrupt", `${name} is not UTF-8 or UTF-16 text`);
  }
}

async function readChatTemplate(files: ModelFiles, config: Json): Promise<string | undefined> {
  const file = await files.read("chat_template.jinja");
  if (file) return templateText("chat_template.jinja", file);
  const stated = config.chat_template ?? (await readJson(files, "chat_template.json"))?.chat_template;
  const chosen: unknown = Array.isArray(stated) ? stated.find((entry) => entry?.name === "default")?.template : stated;
  return typeof chosen === "string" ? chosen : undefined;
}

/** The model's tokenizer, or nothing if it has no tokenizer.json. */
export async function readTokenizer(files: ModelFiles): Promise<Tokenizer | undefined> {
  const definition = await files.read("tokenizer.json");
  if (!definition) return undefined;
  const config = (await readJson(files, "tokenizer_config.json")) ?? {};
  const namedTokens = {
    ...namedTokensOf((await readJson(files, "special_tokens_map.json")) ?? {}),
    ...namedTokensOf(config),
  };
  return tokenizerFrom({ kind: "json", definition, namedTokens, chatTemplate: await readChatTemplate(files, config) });
}
