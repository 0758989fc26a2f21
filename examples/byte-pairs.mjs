// Learns a byte-level BPE tokenizer, in the format of Hugging Face's tokenizer.json.

/** Merges stay within a line, and digits stay single. */
const PIECES = "[^\\n0-9]+\\n?|[0-9]|\\n";

/** The visible character that the format writes for each byte. */
const SYMBOLS = (() => {
  const isVisible = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  let spare = 256;
  return Array.from({ length: 256 }, (_, byte) => String.fromCodePoint(isVisible(byte) ? byte : spare++));
})();

const piecesOf = (text) => text.match(new RegExp(PIECES, "gu"));
const symbolsOf = (piece) => [...Buffer.from(piece)].map((byte) => SYMBOLS[byte]);

function merged(symbols, [left, right]) {
  const result = [];
  for (let at = 0; at < symbols.length; at++)
    result.push(symbols[at] === left && symbols[at + 1] === right ? left + symbols[++at] : symbols[at]);
  return result;
}

function learnMerges(texts, count) {
  const counts = new Map();
  for (const piece of texts.flatMap(piecesOf)) counts.set(piece, (counts.get(piece) ?? 0) + 1);
  let words = [...counts].map(([piece, times]) => [symbolsOf(piece), times]);
  const [merges, known] = [[], new Set(SYMBOLS)];
  while (merges.length < count) {
    const pairs = new Map();
    for (const [symbols, times] of words) {
      for (let at = 1; at < symbols.length; at++) {
        const key = `${symbols[at - 1]} ${symbols[at]}`;
        if (!known.has(symbols[at - 1] + symbols[at])) pairs.set(key, (pairs.get(key) ?? 0) + times);
      }
    }
    const pair = [...pairs].reduce((best, next) => (next[1] > best[1] ? next : best))[0].split(" ");
    merges.push(pair);
    known.add(pair.join(""));
    words = words.map(([symbols, times]) => [merged(symbols, pair), times]);
  }
  return merges;
}

/** Token 0 is `endToken`. */
export function learnTokenizer(texts, size, endToken) {
  const merges = learnMerges(texts, size - SYMBOLS.length - 1);
  const ids = new Map([endToken, ...SYMBOLS, ...merges.map((pair) => pair.join(""))].map((token, id) => [token, id]));
  const encoded = new Map();
  const encodePiece = (piece) => {
    if (!encoded.has(piece))
      encoded.set(
        piece,
        merges.reduce(merged, symbolsOf(piece)).map((token) => ids.get(token)),
      );
    return encoded.get(piece);
  };
  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: false, use_regex: false };
  const split = { type: "Split", pattern: { Regex: PIECES }, behavior: "Isolated", invert: false };
  const flags = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  return {
    encode: (text) => piecesOf(text).flatMap(encodePiece),
    json: {
      version: "1.0",
      added_tokens: [{ id: 0, content: endToken, ...flags }],
      normalizer: null,
      pre_tokenizer: { type: "Sequence", pretokenizers: [split, byteLevel] },
      post_processor: null,
      decoder: byteLevel,
      model: { type: "BPE", vocab: Object.fromEntries(ids), merges },
    },
  };
}
