import { mergeSymbols } from "../merge.js";
import { byteLevelBytes, byteLevelSpelling, bytePieces, pieceBytes, SPACE_MARK } from "../token-bytes.js";
import { type Lookup, noTokenFor } from "../tokenizer.js";
import { type PreTokenizer, wordSplitter } from "./pre-tokenizers.js";
import { TOKEN_TYPE, type Vocabulary } from "./vocabulary.js";

/** The part of a tokenizer that deals with text between special tokens. */
export interface Segmenter {
  encode(text: string, idOf: Lookup): number[];
  /** Of a normal token, or a byte's. */
  bytesOf(token: number): Iterable<number>;
}

export function byteLevelBpe(vocabulary: Vocabulary, pre: PreTokenizer): Segmenter {
  const ranks = new Map<string, number>();
  for (const [rank, pair] of vocabulary.list("merges", "string").entries()) if (!ranks.has(pair)) ranks.set(pair, rank);
  const words = wordSplitter(pre);
  return {
    encode: (text, idOf) =>
      words(text).flatMap((word) => {
        const spelt = byteLevelSpelling(word);
        const symbols =
          pre.wholeWords && idOf(spelt) !== undefined
            ? [spelt]
            : mergeSymbols(spelt, (left, right) => ranks.get(`${left} ${right}`));
        // Some vocabularies lack a few control bytes. Those were left out of the model's training text, too.
        return symbols.flatMap((symbol) => idOf(symbol) ?? [...symbol].flatMap((character) => idOf(character) ?? []));
      }),
    bytesOf: (token) => byteLevelBytes(vocabulary.texts[token]),
  };
}

export function sentencePiece(vocabulary: Vocabulary): Segmenter {
  const { ids, texts, types } = vocabulary;
  const scores = vocabulary.perToken("scores", 0);
  const byteToken = (piece: string): number => {
    const token = ids.get(piece);
    if (token === undefined) throw noTokenFor();
    return token;
  };
  return {
    encode: (text, idOf) =>
      mergeSymbols(text.replaceAll(" ", SPACE_MARK), (left, right) => {
        const token = idOf(left + right);
        return token === undefined ? undefined : -scores[token];
      }).flatMap((symbol) => idOf(symbol) ?? bytePieces(symbol).map(byteToken)),
    bytesOf: (token) => pieceBytes(texts[token], types[token] === TOKEN_TYPE.byte),
  };
}
