import { bytesOf } from "../../graph/param.js";
import type { Program, Range } from "../../planner/program.js";
import type { Device } from "../devices/device.js";
import type { RegionSet } from "../devices/region-set.js";
import type { StateEdit } from "./pass.js";

/** Carries out the host's edits to a Program's state. */
export class StateEditor {
  readonly #device: Device;
  readonly #regions: RegionSet;
  readonly #snapshots: Program["snapshots"];
  readonly #states = new Map<string, Range>();

  constructor(device: Device, regions: RegionSet, { slots, snapshots }: Program) {
    this.#device = device;
    this.#regions = regions;
    this.#snapshots = snapshots;
    for (const { region, offset, bytes, pieces } of slots) {
      for (const piece of pieces)
        if (piece.leaf.kind === "state")
          this.#states.set(piece.leaf.name, { region, offset: offset + piece.offset, bytes });
    }
  }

  async apply(edits: readonly StateEdit[]): Promise<void> {
    for (const edit of edits) {
      if (edit.kind === "write") {
        const state = this.#states.get(edit.state);
        if (state) this.#regions.write({ ...state, offset: state.offset + 4 * edit.firstWord }, bytesOf(edit.words));
        continue;
      }
      const before = this.#snapshots?.parts.map(({ first, places }) => {
        const own = this.#regions.resolve({ ...first, offset: first.offset + edit.slot * first.bytes });
        const kept = this.#regions.resolve(places[edit.snapshot]);
        return edit.kind === "save" ? { source: own, target: kept } : { source: kept, target: own };
      });
      await this.#device.submit([], new Int32Array(), [], { before });
    }
  }
}
