/** The tokens that may come next. */
export interface Mask {
  /** A bit for each token, the first in the lowest bit. */
  readonly allowed: Int32Array;
  /** Whether the text so far is whole. */
  readonly mayEnd: boolean;
}

/** One text on its way to matching a JSON Schema. */
export interface Grammar {
  readonly mask: Mask;
  advance(token: number): Promise<void>;
  /** Rejects if the whole text breaks the schema in a way that masks could not prevent. */
  verify(): Promise<void>;
  close(): void;
}

/** The bytes of every token, one after another, and where each token's end. */
export interface VocabularyBytes {
  readonly bytes: Uint8Array;
  readonly ends: Uint32Array;
}

/** The grammars over one vocabulary. */
export interface Grammars {
  open(schema: object, signal?: AbortSignal): Promise<Grammar>;
  /** Frees all that it holds. A grammar that is still open fails. */
  close(): Promise<void>;
}
