import { messageOf, PlanrunError } from "../host/errors.js";
import type { ModelFiles } from "../host/host.js";
import { decodeText, isRecord } from "../host/text.js";
import { type Json, readJson } from "./json.js";
import { byteLevelBytes, pieceBytes } from "./token-bytes.js";

export interface Tokenizer {
  /** With `framed`, adds what the tokenizer puts around a text, such as BOS. A chat template does that itself. */
  encode(text: string, framed: boolean): number[];
  /** Leaves out special tokens, and the ids of a vocabulary that is padded beyond the tokenizer. */
  decode(tokens: readonly number[]): string;
  /** What a token adds to a text, which need not be whole characters. A special one adds nothing. */
  bytesOf(id: number): Uint8Array;
  isSpecial(id: number): boolean;
  /** Each token as its vocabulary spells it, by id. An id that is only padding has none. */
  spellings(): (string | undefined)[];
  /** Tokens that end a reply, beyond those that the model's config lists. */
  readonly endTokens: readonly number[];
  /** The token that a chat must start with, whether or not its template writes it. */
  readonly chatStart?: number;
  /** `bos_token` and its like, which templates use. */
  readonly namedTokens: Readonly<Record<string, string>>;
  readonly chatTemplate: string | undefined;
}

/** The part of `@huggingface/tokenizers` that is used. Its own declarations do not resolve under NodeNext. */
interface Backing {
  encode(text: string, options: { add_special_tokens: boolean }): { ids: (number | undefined)[] };
  decode(ids: number[], options: { clean_up_tokenization_spaces: boolean }): string;
  token_to_id(token: string): number | undefined;
  get_vocab(withAdded: boolean): Map<string, number>;
  id_to_token(id: number): string | undefined;
  get_added_tokens_decoder(): Map<number, { special: boolean }>;
}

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
  const definition = await readJson(files, "tokenizer.json");
  if (!definition) return undefined;
  const config = (await readJson(files, "tokenizer_config.json")) ?? {};
  const namedTokens = {
    ...namedTokensOf((await readJson(files, "special_tokens_map.json")) ?? {}),
    ...namedTokensOf(config),
  };
  const library = await import("@huggingface/tokenizers");
  let backing: Backing;
  try {
    backing = new library.Tokenizer(definition, config);
  } catch (error) {
    throw new PlanrunError("model_unsupported", `tokenizer.json cannot be used: ${messageOf(error)}`);
  }
  const added = backing.get_added_tokens_decoder();
  const isByteLevel = JSON.stringify(definition.decoder ?? null).includes('"ByteLevel"');
  const special = new Set([...added].filter(([, token]) => token.special).map(([id]) => id));
  const bos = backing.token_to_id(namedTokens.bos_token);

  return {
    encode(text, framed) {
      const { ids } = backing.encode(text, { add_special_tokens: framed });
      if (!ids.every((id) => typeof id === "number"))
        throw new PlanrunError("input_invalid", "the text has a character that the tokenizer has no token for");
      // A text that starts with BOS does not get a second one.
      const isDoubled =
        framed && ids[0] === bos && ids[1] === bos && backing.encode("", { add_special_tokens: true }).ids[0] === bos;
      return isDoubled ? ids.slice(1) : ids;
    },
    decode(tokens) {
      const visible = tokens.filter((id) => !special.has(id) && backing.id_to_token(id) !== undefined);
      return visible.length === 0 ? "" : backing.decode(visible, { clean_up_tokenization_spaces: false });
    },
    bytesOf(id) {
      const spelling = special.has(id) ? "" : (backing.id_to_token(id) ?? "");
      return Uint8Array.from(isByteLevel && !added.has(id) ? byteLevelBytes(spelling) : pieceBytes(spelling));
    },
    endTokens: [backing.token_to_id(namedTokens.eos_token)].filter((token) => token !== undefined),
    isSpecial: (id) => special.has(id),
    spellings() {
      const spellings: string[] = [];
      for (const [text, id] of backing.get_vocab(true)) spellings[id] = text;
      return spellings;
    },
    namedTokens,
    chatTemplate: await readChatTemplate(files, config),
  };
}
