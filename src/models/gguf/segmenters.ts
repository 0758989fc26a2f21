import { PlanrunError } from "../../host/errors.js";
import { BYTE_CHARACTERS, byteLevelBytes, pieceBytes, SPACE_MARK } from "../token-bytes.js";
import { mergeSymbols } from "./merge.js";
import { type PreTokenizer, wordSplitter } from "./pre-tokenizers.js";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.js";

/** The part of a tokenizer that deals with text between special tokens. */
export interface Segmenter {
  encode(text: string): number[];
  /** Of a normal token, or a byte's. */
  bytesOf(token: number): Iterable<number>;
}

const encoder = new TextEncoder();

export function byteLevelBpe(vocabulary: Vocabulary, pre: PreTokenizer): Segmenter {
  const { ids, texts } = vocabulary;
  const ranks = new Map<string, number>();
  for (const [rank, pair] of vocabulary.list("merges", "string").entries()) if (!ranks.has(pair)) ranks.set(pair, rank);
  const words = wordSplitter(pre);
  return {
    encode: (text) =>
      words(text).flatMap((word) => {
        const spelt = Array.from(encoder.encode(word), (byte) => BYTE_CHARACTERS[byte]).join("");
        const symbols =
          pre.wholeWords && ids.has(spelt)
            ? [spelt]
            : mergeSymbols(spelt, (left, right) => ranks.get(`${left} ${right}`));
        // Some vocabularies lack a few control bytes. Those were left out of the model's training text, too.
        return symbols.flatMap(
          (symbol) => ids.get(symbol) ?? [...symbol].flatMap((character) => ids.get(character) ?? []),
        );
      }),
    bytesOf: (token) => byteLevelBytes(texts[token]),
  };
}

export function sentencePiece(vocabulary: Vocabulary): Segmenter {
  const { ids, texts, types } = vocabulary;
  const scores = vocabulary.perToken("scores", 0);
  const rankOf = (left: string, right: string): number | undefined => {
    const token = ids.get(left + right);
    return token === undefined ? undefined : -scores[token];
  };
  const byteToken = (byte: number): number => {
    const token = ids.get(`<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
    if (token === undefined)
      throw new PlanrunError("input_invalid", "the text has a character that the tokenizer has no token for");
    return token;
  };
  return {
    encode: (text) =>
      mergeSymbols(text.replaceAll(" ", SPACE_MARK), rankOf).flatMap(
        (symbol) => ids.get(symbol) ?? Array.from(encoder.encode(symbol), byteToken),
      ),
    bytesOf: (token) => pieceBytes(texts[token], types[token] === TOKEN_TYPE.byte),
  };
}
