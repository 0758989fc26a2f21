import type { DimValues } from "../../../graph/dim.js";
import type { GraphData } from "../../../graph/node.js";
import { PlanrunError } from "../../../host/errors.js";
import { type DeviceProfile, usableBytes } from "../../../host/profile.js";
import { formatBytes } from "../../../host/text.js";
import { CompilePipeline } from "../../../planner/pipeline.js";
import { type Program, regionBytes } from "../../../planner/program.js";
import type { LirTemplate } from "../../../planner/schedule/template.js";

/** One graph for one device: compiled once, and specialized for each shape. It needs no open device. */
export class GraphCompiler {
  readonly profile: DeviceProfile;
  readonly template: LirTemplate;
  readonly #pipeline: CompilePipeline;

  constructor(graph: GraphData, profile: DeviceProfile) {
    this.profile = profile;
    this.#pipeline = new CompilePipeline(profile);
    this.template = this.#pipeline.compileMir({ stage: "mir", graph });
  }

  /** Throws `does_not_fit` if the device cannot hold the result. */
  specialize(dims: DimValues): Program {
    const program = this.#pipeline.specializeLir(this.template, { dims });
    const [needed, usable] = [regionBytes(program), usableBytes(this.profile)];
    if (usable !== undefined && needed > usable)
      throw new PlanrunError(
        "does_not_fit",
        `it needs ${formatBytes(needed)}, and the device has ${formatBytes(usable)}`,
      );
    return program;
  }
}
