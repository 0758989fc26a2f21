export const SPACE_MARK = "\u2581";

const encoder = new TextEncoder();

/** Byte-level BPE writes a byte as a visible character: itself if it is one, and otherwise the next from U+0100. */
export const BYTE_CHARACTERS: readonly string[] = (() => {
  let spare = 256;
  return Array.from({ length: 256 }, (_, byte) =>
    String.fromCharCode(byte > 32 && (byte < 127 || byte > 160) && byte !== 173 ? byte : spare++),
  );
})();

const BYTES = new Map(BYTE_CHARACTERS.map((character, byte) => [character, byte]));

export function byteLevelSpelling(text: string): string {
  let spelling = "";
  for (const byte of encoder.encode(text)) spelling += BYTE_CHARACTERS[byte];
  return spelling;
}

export function byteLevelBytes(spelling: string): number[] {
  return [...spelling].flatMap((character) => BYTES.get(character) ?? [...encoder.encode(character)]);
}

/** How SentencePiece spells each byte of a text that it has no piece for. */
export function bytePieces(text: string): string[] {
  return Array.from(encoder.encode(text), (byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
}

/** SentencePiece marks a space, and spells a lone byte as `<0x0A>`. */
export function pieceBytes(spelling: string, mayBeByte = true): Iterable<number> {
  return mayBeByte && /^<0x[0-9A-F]{2}>$/i.test(spelling)
    ? [Number.parseInt(spelling.slice(3, 5), 16)]
    : encoder.encode(spelling.replaceAll(SPACE_MARK, " "));
}
