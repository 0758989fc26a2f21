/** What a grammar's thread is asked to do, for the reply with this `id`. */
export type Task = { readonly id: number } & (
  | { readonly kind: "open"; readonly schema: string; readonly narrowed: string }
  | { readonly kind: "advance"; readonly token: number }
  | { readonly kind: "verify" | "close" }
);

/** How many compiled schemas a thread keeps. */
export const KEPT_GRAMMARS = 16;
