import type { RegionKind } from "../../../../planner/program.js";

/** The specification's values. Node has no GPUBufferUsage global, and planrun adds none. */
export const [MAP_READ, COPY_SRC, COPY_DST, UNIFORM, STORAGE, QUERY_RESOLVE] = [0x1, 0x4, 0x8, 0x40, 0x80, 0x200];
export const COMPUTE_STAGE = 0x4;

export const USAGES: Record<RegionKind, number> = {
  weight: STORAGE | COPY_DST | COPY_SRC,
  table: STORAGE | COPY_DST,
  input: STORAGE | COPY_DST,
  state: STORAGE | COPY_DST | COPY_SRC,
  arena: STORAGE | COPY_DST | COPY_SRC,
  scratch: STORAGE,
  uniform: UNIFORM | COPY_DST,
  readback: MAP_READ | COPY_DST,
};
