import type { Shape } from "../dim.js";
import { demand, type Op } from "./op.js";

export interface ExchangeAttrs {
  /** The ranks that are sent the input. This rank may be one. */
  readonly to: readonly number[];
  /** The ranks whose parts make the result. They are combined in this order, so every rank gets the same bits. */
  readonly from: readonly number[];
  /** `join` puts the parts' rows side by side. Default: `sum`. */
  readonly combine?: "sum" | "max" | "join";
  /** For a result that is not like the input. It is then f32. */
  readonly shape?: Shape;
}

/** Every collective, and the two ends of a pipeline's link. The host does it, between two submissions. */
const exchange: Op<ExchangeAttrs> = {
  kernel: "exchange",
  dimAttrs: ["shape"],
  infer([x], { to, from, shape }) {
    demand(to.length + from.length > 0, "it needs a peer");
    return shape ? { dtype: "f32", shape } : x;
  },
};

export const exchangeOps = { exchange };
