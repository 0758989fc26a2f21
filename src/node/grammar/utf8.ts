import { isUtf8 } from "node:buffer";

/** Ways to finish a character. After E0 and F0 the next byte must be high, and after ED and F4 low. */
const ENDINGS = [[], ...[0x80, 0xbf].flatMap((byte) => [[byte], [byte, byte], [byte, byte, byte]])].map((bytes) =>
  Uint8Array.from(bytes),
);

/** The grammar library takes overlong forms and surrogates for characters, which a reader would count as several. */
export class Utf8Guard {
  readonly #vocabulary: readonly Uint8Array[];
  /** The tokens that are not whole characters. The library judges the others rightly. */
  readonly #fragments: number[];

  constructor(vocabulary: readonly Uint8Array[]) {
    this.#vocabulary = vocabulary;
    this.#fragments = [...vocabulary.keys()].filter((token) => !isUtf8(vocabulary[token]));
  }

  /** Clears the bit of each token that would spoil the text of `tokens`. */
  restrict(allowed: Int32Array, tokens: readonly number[]): void {
    const recent = Buffer.concat(tokens.slice(-4).map((token) => this.#vocabulary[token]));
    const last = recent.subarray(
      Math.max(
        0,
        recent.findLastIndex((byte) => byte >> 6 !== 2),
      ),
    );
    for (const token of this.#fragments) {
      const bit = 1 << (token & 31);
      if (
        allowed[token >> 5] & bit &&
        !ENDINGS.some((ending) => isUtf8(Buffer.concat([last, this.#vocabulary[token], ending])))
      )
        allowed[token >> 5] &= ~bit;
    }
  }
}
