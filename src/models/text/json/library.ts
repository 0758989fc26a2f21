import * as library from "@huggingface/tokenizers";

/** What is used of the JavaScript port of `tokenizers`, whose own declarations do not resolve under Node's rules. */
interface Used {
  readonly SplitPreTokenizer: new (config: object) => { readonly pattern: RegExp };
  readonly SequenceDecoder: new (config: object) => (spellings: string[]) => string;
}

export const { SplitPreTokenizer, SequenceDecoder } = library as unknown as Used;
