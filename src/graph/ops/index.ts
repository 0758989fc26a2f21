import { attentionOps } from "./attention.js";
import { controlOps } from "./control.js";
import { dotAttentionOps } from "./dot-attention.js";
import { elementwiseOps } from "./elementwise.js";
import { exchangeOps } from "./exchange.js";
import { expertOps } from "./experts.js";
import { linearOps } from "./linear.js";
import { movementOps } from "./movement.js";
import type { Op } from "./op.js";
import { recurrentOps } from "./recurrent.js";
import { reductionOps } from "./reduction.js";
import { rotaryOps } from "./rotary.js";
import { sequenceOps } from "./sequence.js";
import { windowOps } from "./windows.js";

export const OPS = {
  ...elementwiseOps,
  ...movementOps,
  ...reductionOps,
  ...linearOps,
  ...rotaryOps,
  ...attentionOps,
  ...dotAttentionOps,
  ...controlOps,
  ...sequenceOps,
  ...expertOps,
  ...recurrentOps,
  ...exchangeOps,
  ...windowOps,
};

export type OpName = keyof typeof OPS;
export type AttrsOf<Name extends OpName> = (typeof OPS)[Name] extends Op<infer Attrs> ? Attrs : never;

/** For passes, which hand a node's attributes back to its own op and need not know their type. */
export function opNamed(name: OpName): Op<object> {
  return OPS[name] as Op<object>;
}
