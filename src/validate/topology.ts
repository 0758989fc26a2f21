import { type Finding, fault } from "../plan/diagnostic.js";
import type { PlanData } from "../plan/schema.js";
import { batchDimOf } from "../planner/sharding/batch.js";
import { SplitError, type Topology } from "../planner/sharding/ranks.js";
import { shardModel } from "../planner/sharding/shard.js";
import type { Workload } from "./model.js";

const ALONE: Topology = { tensor: 1, pipeline: 1, expert: 1, data: 1 };

/** Each axis that the model cannot be split along as the plan asks. */
export function checkTopology({ topology, weight_transformation }: PlanData, model: Workload): Finding[] {
  const axes = (Object.keys(ALONE) as (keyof Topology)[]).filter((axis) => topology[axis] > 1);
  return axes.flatMap((axis) => {
    try {
      if (model.stage === "hir") shardModel(model, { ...ALONE, [axis]: topology[axis] }, 0, weight_transformation);
      else if (axis !== "data")
        throw new SplitError(axis, topology[axis], "training and tensor graphs are split by data alone");
      else if (model.training) batchDimOf(model.graph, topology.data);
      return [];
    } catch (error) {
      if (error instanceof SplitError) return [fault("split_invalid", ["topology", error.axis], error.message)];
      throw error;
    }
  });
}
