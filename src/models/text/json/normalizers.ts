import { z } from "zod/v3";
import { classOf, lowerCase, normalized } from "../characters.js";
import { type Kinds, partOf, patternSchema, spaceAfter, spaceBefore } from "./parts.js";
import { precompiled } from "./precompiled.js";

export type Normalizer = (text: string) => string;

const BERT_DROPS = new RegExp(String.raw`(?![\t\n\r])[\p{Cc}\p{Co}\uFFFD${classOf("format8")}]`, "gu");
const [NONSPACING_MARKS, MARKS] = (["nonspacing8", "mark9"] as const).map(
  (table) => new RegExp(`[${classOf(table)}]`, "gu"),
);
const BERT_CHINESE =
  /[\u3400-\u4DBF\u4E00-\u9FFF\uF900-\uFAFF\u{20000}-\u{2A6DF}\u{2A700}-\u{2B81F}\u{2B920}-\u{2CEAF}\u{2F800}-\u{2FA1F}]/gu;

const inTurn =
  (steps: readonly (Normalizer | false)[]): Normalizer =>
  (text) =>
    steps.reduce((own, step) => (step ? step(own) : own), text);

const unicodeForm = (form: string) => (): Normalizer => (text) => normalized(text, form);

export const NORMALIZERS: Kinds<Normalizer> = {
  BertNormalizer(read) {
    const on = z.boolean().default(true);
    const own = read({
      clean_text: on,
      handle_chinese_chars: on,
      lowercase: on,
      strip_accents: z.boolean().optional(),
    });
    return inTurn([
      own.clean_text && ((text) => text.replace(BERT_DROPS, "").replace(/\p{White_Space}/gu, " ")),
      own.handle_chinese_chars && ((text) => text.replace(BERT_CHINESE, " $& ")),
      (own.strip_accents ?? own.lowercase) && ((text) => normalized(text, "NFD").replace(NONSPACING_MARKS, "")),
      own.lowercase && lowerCase,
    ]);
  },
  Lowercase: () => lowerCase,
  NFC: unicodeForm("NFC"),
  NFD: unicodeForm("NFD"),
  NFKC: unicodeForm("NFKC"),
  NFKD: unicodeForm("NFKD"),
  Precompiled: (read) => precompiled(read({ precompiled_charsmap: z.string().default("") }).precompiled_charsmap),
  Prepend(read) {
    const { prepend } = read({ prepend: z.string() });
    return (text) => text && prepend + text;
  },
  Replace(read) {
    const { pattern, content } = read({ pattern: patternSchema, content: z.string() });
    return (text) => (text === "" ? text : text.replace(pattern, () => content));
  },
  Sequence: (read) => inTurn(read({ normalizers: z.array(z.unknown()) }).normalizers.map(normalizerOf)),
  Strip(read) {
    const { strip_left, strip_right } = read({ strip_left: z.boolean(), strip_right: z.boolean() });
    return (text) =>
      text.slice(strip_left ? spaceAfter(text, 0) : 0, strip_right ? spaceBefore(text, text.length) : text.length);
  },
  StripAccents: () => (text) => text.replace(MARKS, ""),
};

export function normalizerOf(config: unknown): Normalizer {
  return config ? partOf(NORMALIZERS, "normalizer", config) : inTurn([]);
}
