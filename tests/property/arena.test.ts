import fc from "fast-check";
import { expect, it } from "vitest";
import { stepsOf } from "../../src/planner/program.js";
import { compileGraph, ENGINES } from "../support/devices.js";
import { randomGraph } from "../support/random-graph.js";

const overlap = (a, b) => a.region === b.region && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;

/** Replays a variant's steps on addresses alone. A step may read only what is still as some step wrote it. */
function faultsOf(program) {
  const [variant] = program.variants;
  const faults = [];
  let intact = [];
  const isIntact = (range) =>
    intact.some(
      (other) => other.region === range.region && other.offset === range.offset && other.bytes >= range.bytes,
    );
  for (const [index, step] of stepsOf(variant).entries()) {
    const kernel = program.kernels.find(({ key }) => key === step.kernel);
    const written = new Set((kernel.sections ?? [kernel]).map(({ body }) => kernel.operands[body.operand].binding));
    const arena = [...step.buffers.entries()].filter(([, buffer]) => buffer.region?.startsWith("arena"));
    for (const [binding, range] of arena) {
      if (arena.some(([other, otherRange]) => other !== binding && overlap(range, otherRange)))
        faults.push(`step ${index} binds overlapping ranges`);
      if (!written.has(binding) && !isIntact(range)) faults.push(`step ${index} reads what was overwritten`);
      if (
        range.offset % 256 !== 0 ||
        range.offset + range.bytes > program.regions.find(({ id }) => id === range.region).bytes
      )
        faults.push(`step ${index} is misplaced`);
      if (!variant.lifetimes.some((life) => life.first <= index && index <= life.last && overlap(life, range)))
        faults.push(`step ${index} is outside a lifetime`);
    }
    for (const [binding, range] of arena)
      if (written.has(binding)) intact = [...intact.filter((other) => !overlap(other, range)), range];
  }
  for (const output of variant.manifest.outputs) if (!isIntact(output)) faults.push(`${output.name} was overwritten`);
  for (const a of variant.lifetimes) {
    if (variant.lifetimes.some((b) => a !== b && a.first <= b.last && b.first <= a.last && overlap(a, b)))
      faults.push(`${a.name} overlaps a live buffer`);
  }
  return faults;
}

const compile = (seed, rows, fusion, regionBytes) =>
  compileGraph(ENGINES[0], randomGraph(seed, 30).graph, {
    binding: { dims: { rows } },
    options: { fusion },
    target: { regionBytes },
  });

it("live buffers never overlap, in one region or in many", () => {
  fc.assert(
    fc.property(
      fc.nat(),
      fc.integer({ min: 1, max: 12 }),
      fc.boolean(),
      fc.constantFrom(2 ** 16, 2 ** 27),
      (seed, rows, fusion, regionBytes) => {
        const program = compile(seed, rows, fusion, regionBytes);
        expect(faultsOf(program)).toEqual([]);
        for (const { bytes } of program.regions) expect(bytes).toBeLessThanOrEqual(regionBytes);
        for (const { buffers } of stepsOf(program.variants[0])) expect(buffers.length).toBeLessThanOrEqual(8);
      },
    ),
    { seed: 3, numRuns: 300 },
  );
});

it("that check notices two buffers at one address", () => {
  const program = JSON.parse(
    JSON.stringify(compile(1, 4, false, 2 ** 27)).replace(/("region":"arena.0","offset":)256\b/g, "$10"),
  );
  expect(faultsOf(program)).not.toEqual([]);
});

it("the arena is within a quarter of the most that is ever live, over many graphs", () => {
  let [arena, peak] = [0, 0];
  for (let seed = 0; seed < 50; seed++) {
    const { regions, variants } = compile(seed, 64, false, 2 ** 27);
    const [{ lifetimes }] = variants;
    arena += regions.find(({ kind }) => kind === "arena").bytes;
    peak += Math.max(
      ...lifetimes.map(({ first }) =>
        lifetimes.reduce((sum, life) => sum + (life.first <= first && first <= life.last ? life.bytes : 0), 0),
      ),
    );
  }
  expect(arena / peak).toBeLessThan(1.25);
});
