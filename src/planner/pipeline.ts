import type { HirModule } from "../graph/blocks.js";
import type { GraphData } from "../graph/node.js";
import { PlanrunError } from "../host/errors.js";
import type { Binding } from "./binding.js";
import { type FusionReport, fuse } from "./fuse.js";
import type { FusedGroup } from "./group.js";
import { lowerBlocks } from "./lower/blocks.js";
import type { LoweringOptions } from "./lower/step.js";
import { preprocess } from "./preprocess.js";
import type { Program } from "./program.js";
import { specialize } from "./specialize.js";
import type { Target } from "./target.js";
import { type LirTemplate, planTemplate } from "./template.js";

/** MIR: a tensor graph with symbolic dims. */
export interface MirModule {
  readonly stage: "mir";
  readonly graph: GraphData;
}

/** MIR after fusion: the same graph, divided into kernels. */
export interface FusedMirModule extends MirModule {
  readonly groups: readonly FusedGroup[];
  readonly rejectedFusions: FusionReport["rejected"];
}

export interface CompileOptions {
  readonly fusion?: boolean;
  readonly assertFusionClean?: boolean;
  readonly arenaAlignment?: number;
  readonly segmentStarts?: readonly string[];
}

/** HIR to MIR to LIR. Every stage is a pure function of its arguments, the target and the options. */
export class CompilePipeline {
  readonly target: Target;
  readonly fusion: boolean;
  readonly assertFusionClean: boolean;
  readonly arenaAlignment: number;
  readonly segmentStarts: readonly string[];

  constructor(target: Target, options: CompileOptions = {}) {
    this.target = target;
    this.fusion = options.fusion ?? true;
    this.assertFusionClean = options.assertFusionClean ?? false;
    this.arenaAlignment = options.arenaAlignment ?? 256;
    this.segmentStarts = options.segmentStarts ?? [];
  }

  lowerHir(hir: HirModule, options: LoweringOptions): MirModule {
    return { stage: "mir", graph: lowerBlocks(hir, options) };
  }

  preprocessMir({ graph }: MirModule): MirModule {
    return { stage: "mir", graph: preprocess(graph, this.target) };
  }

  optimizeWithReport(mir: MirModule): { mir: FusedMirModule; report: FusionReport } {
    const { graph } = this.preprocessMir(mir);
    const { groups, report } = fuse(graph, this.target, this.fusion);
    if (this.assertFusionClean && report.rejected.length > 0) {
      const reasons = report.rejected.map(
        ({ block, node, op, reason }) => `${op} (${block ?? `node ${node}`}): ${reason}`,
      );
      throw new PlanrunError(
        "does_not_fit",
        `${reasons.length} fusions were turned down: ${reasons.slice(0, 5).join("; ")}`,
        {
          hint: "compile.assert_fusion_clean asks for this check",
        },
      );
    }
    return { mir: { stage: "mir", graph, groups, rejectedFusions: report.rejected }, report };
  }

  optimize(mir: MirModule): FusedMirModule {
    return this.optimizeWithReport(mir).mir;
  }

  planLir(mir: FusedMirModule): LirTemplate {
    return planTemplate(mir, this.target);
  }

  specializeLir(lir: LirTemplate, binding: Binding): Program {
    return specialize(lir, binding, this.target, this);
  }

  compileMir(mir: MirModule): LirTemplate {
    return this.planLir(this.optimize(mir));
  }

  compileHir(hir: HirModule, options: LoweringOptions): LirTemplate {
    return this.compileMir(this.lowerHir(hir, options));
  }

  compileGraph(graph: GraphData): LirTemplate {
    return this.compileMir({ stage: "mir", graph });
  }
}
