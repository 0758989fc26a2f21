import { canonicalJson } from "../../../host/digest.js";
import { invariant, PlanrunError } from "../../../host/errors.js";
import type { Decided, GraphModel, OpenGraph } from "../../../models/graph-model.js";
import { Queue } from "../../queue.js";
import type { Outputs } from "./graph-devices.js";
import type { GraphSession, HostedGraphSession } from "./graph-session.js";
import type { Signature, Tensors } from "./signature.js";

function onlyRuns(): never {
  throw new PlanrunError("input_invalid", "this model's graph is built from its inputs, so it can only be run");
}

/** A model whose graph depends on the sizes or values of some inputs. It is built and loaded again when those change. */
export class ShapedSession implements GraphSession {
  readonly signature: Signature;
  readonly setParam = onlyRuns;
  readonly getParam = onlyRuns;
  readonly gradients = onlyRuns;
  readonly trainStep = onlyRuns;
  readonly save = onlyRuns;
  readonly #model: GraphModel;
  readonly #load: (model: GraphModel) => Promise<HostedGraphSession>;
  readonly #queue = new Queue();
  #current: HostedGraphSession;
  #key: string | undefined;
  #isDisposed = false;

  /** `blank` is the session of the model's inputs alone. */
  constructor(model: GraphModel, blank: HostedGraphSession, load: (model: GraphModel) => Promise<HostedGraphSession>) {
    this.signature = blank.signature;
    this.#model = model;
    this.#current = blank;
    this.#load = load;
  }

  /** The one that ran last. */
  get current(): HostedGraphSession {
    return this.#current;
  }

  get device(): GraphSession["device"] {
    return this.#current.device;
  }

  get fallbacks(): GraphSession["fallbacks"] {
    return this.#current.fallbacks;
  }

  get stats(): GraphSession["stats"] {
    return this.#current.stats;
  }

  run(inputs: Tensors): Promise<Outputs> {
    return this.#queue.add(async () => {
      if (this.#isDisposed) throw new PlanrunError("disposed", "the session has been disposed");
      const open = this.#model.open as OpenGraph;
      const { dims, arrays } = this.#current.checked(inputs, this.signature);
      const given: Decided = { dims, values: arrays };
      if (canonicalJson(open.relevant(given)) !== this.#key) {
        const parts = open.at(given);
        invariant(parts, "a graph is undecided with all its inputs given");
        this.#key = undefined;
        await this.#current.dispose();
        this.#current = await this.#load({ ...this.#model, ...parts, open: undefined, fixed: [...open.dims] });
        this.#key = canonicalJson(open.relevant(given));
      }
      return this.#current.run(inputs);
    });
  }

  dispose(): Promise<void> {
    return this.#queue.add(() => {
      this.#isDisposed = true;
      return this.#current.dispose();
    });
  }
}
