import type { Tokenizer } from "../tokenizer.js";
import { UTF8 } from "./cursor.js";
import type { Metadata } from "./header.js";
import { byteLevelBpe, sentencePiece } from "./segmenters.js";
import { TOKEN_TYPE, type TokenizerSettings, Vocabulary } from "./vocabulary.js";

const { normal, unknown, control, userDefined, byte } = TOKEN_TYPE;
const NEVER_TRIMMING = ["<unk>", "<s>", "<|endoftext|>"];
const encoder = new TextEncoder();

/** Cuts a text at the tokens that are matched whole, the longest of them first. */
function specialSplitter({ texts, types, ids }: Vocabulary, trims: boolean): (text: string) => (string | number)[] {
  const isWhole = (text: string, token: number): boolean =>
    text !== "" &&
    (types[token] === control ||
      types[token] === userDefined ||
      types[token] === unknown ||
      (trims && text === "</s>"));
  const specials = texts
    .filter(isWhole)
    .map((text) => ({ text, bytes: encoder.encode(text).length }))
    .sort((a, b) => b.bytes - a.bytes)
    .map(({ text }) => text);
  const cut = (piece: string, special: string): (string | number)[] => {
    const trimmed = trims && !NEVER_TRIMMING.includes(special);
    return piece
      .split(special)
      .flatMap((part, index) =>
        index === 0 ? part : [ids.get(special) as number, trimmed ? part.replace(/^[\t-\r ]+/, "") : part],
      );
  };
  return (text) =>
    specials
      .filter((special) => text.includes(special))
      .reduce<(string | number)[]>(
        (pieces, special) => pieces.flatMap((piece) => (typeof piece === "string" ? cut(piece, special) : piece)),
        [text],
      )
      .filter((piece) => piece !== "");
}

/** The tokenizer that a GGUF file holds. It gives the ids that llama.cpp does, except that it never doubles a BOS. */
export function ggufTokenizer(settings: TokenizerSettings, metadata: Metadata, name: string): Tokenizer {
  const vocabulary = new Vocabulary(metadata, name);
  const { texts, types } = vocabulary;
  const segmenter = settings.kind === "bpe" ? byteLevelBpe(vocabulary, settings.pre) : sentencePiece(vocabulary);
  const split = specialSplitter(vocabulary, settings.trimsAfterSpecial);
  const named = Object.entries(settings.named).filter(
    (entry): entry is [string, number] => texts[entry[1] ?? -1] !== undefined,
  );
  const { bos_token: bos, eos_token: eos } = Object.fromEntries(named) as TokenizerSettings["named"];
  const start = settings.addsBos ? bos : undefined;
  const template = metadata.get("tokenizer.chat_template");
  const bytesOf = (token: number): number[] => {
    if (types[token] === userDefined) return [...encoder.encode(texts[token])];
    return token < texts.length && (types[token] === normal || types[token] === byte)
      ? [...segmenter.bytesOf(token)]
      : [];
  };

  return {
    encode(text, framed) {
      const tokens = split(text.replace(/\p{Surrogate}/gu, "\uFFFD")).flatMap((piece) =>
        typeof piece === "number" ? piece : segmenter.encode(settings.addsSpace ? ` ${piece}` : piece),
      );
      if (framed && start !== undefined && tokens[0] !== start) tokens.unshift(start);
      if (framed && settings.addsEos && eos !== undefined) tokens.push(eos);
      return tokens;
    },
    decode(tokens) {
      const bytes = tokens.flatMap(bytesOf);
      return UTF8.decode(Uint8Array.from(settings.addsSpace && bytes[0] === 32 ? bytes.slice(1) : bytes));
    },
    bytesOf: (token) => Uint8Array.from(bytesOf(token)),
    isSpecial: (token) => types[token] === control,
    spellings: () => texts.map((text) => (/^\[PAD\d+\]$/.test(text) ? undefined : text)),
    endTokens: vocabulary.endTokens,
    chatStart: start,
    namedTokens: Object.fromEntries(named.map(([key, token]) => [key, texts[token]])),
    chatTemplate: typeof template === "string" ? template : undefined,
  };
}
