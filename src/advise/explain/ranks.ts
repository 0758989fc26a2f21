import { storedBytes } from "../../graph/format.js";
import { sum } from "../../host/numbers.js";
import { type DeviceSpec, deviceName } from "../../host/profile.js";
import { formatBytes } from "../../host/text.js";
import { hostBytes } from "../../planner/memory/host-memory.js";
import { copiesOf, type Program, regionBytes, variantFor } from "../../planner/program.js";
import { exchangesOf, sentBytes } from "../../planner/sharding/exchanges.js";
import { type Coordinates, coordinatesOf, replicaSize, type Topology } from "../../planner/sharding/ranks.js";
import type { RankFit } from "../../validate/ranks.js";

export interface RankReport {
  readonly rank: number;
  readonly coordinates: Coordinates;
  readonly device: DeviceSpec;
  readonly device_bytes: number;
  readonly weight_bytes: number;
  /** Of the repeated layers, in whatever tier. */
  readonly block_weight_bytes: number;
  readonly host_bytes: number;
  /** In decode. Each exchange is a wait for another rank, or a message to one. */
  readonly exchanges_per_token: number;
  readonly sent_bytes_per_token: number;
}

export function rankReport({ rank, spec, program: planned, part }: RankFit, topology: Topology): RankReport {
  const program = planned as Program;
  const decode = variantFor(program, "decode", 1);
  const inLayers = new Set(
    part?.stage === "hir" ? part.blocks.flatMap(({ name, layer }) => (layer === undefined ? [] : name)) : [],
  );
  const weights = program.slots.filter(
    ({ block = "", pieces }) => inLayers.has(block) && pieces[0].leaf.kind === "param",
  );
  return {
    rank,
    coordinates: coordinatesOf(topology, rank),
    device: spec,
    device_bytes: regionBytes(program),
    weight_bytes: regionBytes(program, ["weight"]),
    block_weight_bytes: sum(weights.map((slot) => copiesOf(program, slot) * sum(slot.pieces.map(storedBytes)))),
    host_bytes: hostBytes(program),
    exchanges_per_token: decode ? exchangesOf(decode).length : 0,
    sent_bytes_per_token: decode ? sentBytes(decode, rank % replicaSize(topology)) : 0,
  };
}

export function rankRows(ranks: readonly RankReport[]): [string, string][] {
  return (ranks.length > 1 ? ranks : []).map((own) => [
    `rank ${own.rank}`,
    `${deviceName(own.device)}: ${formatBytes(own.device_bytes)}, ${formatBytes(own.weight_bytes)} of it weights; ` +
      `sends ${formatBytes(own.sent_bytes_per_token)} a token, in ${own.exchanges_per_token} exchanges`,
  ]);
}
