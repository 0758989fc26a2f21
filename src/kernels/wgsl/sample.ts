import { CHOICE_FIELDS, DRAW_FIELDS, SETTING_FIELDS } from "../../graph/ops/sequence.js";
import { INFINITY_BITS, MAX_F32 } from "../../graph/scalar.js";
import { code, range } from "../code.js";
import type { SampleKernel } from "../kernel.js";
import { MIX_MULTIPLIERS, MIX_OFFSET } from "../sampling.js";
import { combineFunction } from "./combine.js";
import { loadElement } from "./decode.js";
import { magnitudeBits } from "./floats.js";
import { storeElements } from "./scalar.js";
import { floatLiteral, Shader, type WgslKernel } from "./shader.js";

/**
 * The `sample` op, one workgroup a row. Greedy choice is one pass over the logits.
 *
 * Nothing is sorted. A score's bits are mapped to a u32 rank with the same order, and top-k and top-p each search for
 * the rank at which to cut, four bits a pass: a pass measures (count or probability) what lies at or above each of 16
 * candidate ranks. There are no atomics, so sums have a fixed order.
 */
export function sampleShader(kernel: SampleKernel): WgslKernel {
  const { threads, capacity } = kernel;
  const [logits, history, draws, settings, result, scratch] = kernel.ports;
  const vocabulary = kernel.operands[logits].columns;
  const shader = new Shader(kernel);
  const eachToken = `for (var token = thread; token < ${vocabulary}; token += ${threads})`;
  const lowest = floatLiteral(-MAX_F32);
  const bestOf = combineFunction(
    shader,
    { name: "best_of", type: "Choice", merge: (a, b) => `better(${a}, ${b})` },
    threads,
    threads,
  );
  const sumOf = combineFunction(
    shader,
    { name: "sum_of", type: "vec4<f32>", merge: (a, b) => `${a} + ${b}` },
    threads,
    threads,
  );
  const totalOf = combineFunction(
    shader,
    { name: "total_of", type: "u32", merge: (a, b) => `${a} + ${b}` },
    threads,
    threads,
  );
  const choice = { token: "chosen", checksum: "checksum", best: "best.score" };
  const quarters = range(4);

  shader.declare(
    "sampling",
    () => code`
    struct Choice { score: f32, token: i32 }
    struct Draw { ${[...DRAW_FIELDS.map((name) => `${name}: i32`), ...SETTING_FIELDS.map((name) => `${name}: f32`)].join(", ")} }
    var<workgroup> shared_draw: Draw;
    fn better(a: Choice, b: Choice) -> Choice {
      if (b.score > a.score || (b.score == a.score && b.token < a.token)) { return b; }
      return a;
    }
    fn score_of(draw: Draw, at: i32) -> f32 {
      if (draw.repetitionPenalty != 1.0) { return ${loadElement(shader, scratch, "at")}; }
      return ${loadElement(shader, logits, "at")};
    }
    fn rank_of(score: f32) -> u32 {
      let bits = bitcast<u32>(score);
      return bits ^ select(0x80000000u, 0xffffffffu, bits >= 0x80000000u);
    }
    // The highest rank, from floor up, at or above which lie top-k tokens, or if by_mass, top-p of the probability.
    fn find_cut(draw: Draw, base: i32, thread: i32, best: f32, floor: u32, by_mass: bool) -> u32 {
      var cut = 0u;
      var goal = f32(draw.topK);
      for (var shift = 28; shift >= 0; shift -= 4) {
        ${quarters.map((part) => [
          `let ranks${part} = vec4(cut) | (vec4(${range(4)
            .map((digit) => `${4 * part + digit}u`)
            .join(", ")}) << vec4(u32(shift)));`,
          `var above${part} = vec4(0.0);`,
        ])}
        ${eachToken} {
          let score = score_of(draw, base + token);
          let rank = rank_of(score);
          if (rank >= max(floor, cut)) {
            let weight = vec4(select(1.0, exp((score - best) / draw.temperature), by_mass));
            ${quarters.map((part) => `above${part} += select(vec4(0.0), weight, vec4(rank) >= ranks${part});`)}
          }
        }
        // Each copy of a barrier adds to the time that a driver takes to compile, so the four sums go through one.
        var reached = 0u;
        for (var part = 0; part < 4; part++) {
          let above = ${sumOf}(above0, thread);
          if (by_mass && shift == 28 && part == 0) { goal = draw.topP * above.x; }
          reached += dot(vec4<u32>(above >= vec4(goal)), vec4(1u));
          ${range(3).map((part) => `above${part} = above${part + 1};`)}
        }
        cut |= (max(reached, 1u) - 1u) << u32(shift);
      }
      return max(floor, cut);
    }
    fn mix(input: u32) -> u32 {
      let a = (input ^ (input >> 16u)) * ${MIX_MULTIPLIERS[0]}u;
      let b = (a ^ (a >> 13u)) * ${MIX_MULTIPLIERS[1]}u;
      return b ^ (b >> 16u);
    }
    fn gumbel(stream: u32, token: i32) -> f32 {
      let u = (f32(mix(mix(u32(token) + ${MIX_OFFSET}u) ^ stream) >> 9u) + 0.5) / 8388608.0;
      // The winners are the tokens with small u, where a driver's log(1 - u) has no correct digit.
      let series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25)));
      return -log(select(-log(1.0 - u), series, u < 0.03125));
    }`,
  );

  const fields = (names: readonly string[], operand: number): string[] =>
    names.map(
      (name, index) => `shared_draw.${name} = ${loadElement(shader, operand, `group * ${names.length} + ${index}`)};`,
    );
  const main = code`
    if (group >= rows) { return; }
    let base = group * ${vocabulary};
    if (thread == 0) {
      ${fields(DRAW_FIELDS, draws)}
      ${fields(SETTING_FIELDS, settings)}
    }
    let draw = workgroupUniformLoad(&shared_draw);
    if (draw.repetitionPenalty != 1.0) {
      ${eachToken} { ${storeElements(shader, scratch, "base + token", [loadElement(shader, logits, "base + token")])} }
      storageBarrier();
      // A token that occurs twice is written twice with one value, so it is penalized once.
      for (var position = thread; position <= min(draw.position, ${capacity - 1}); position += ${threads}) {
        let at = base + clamp(${loadElement(shader, history, `draw.slot * ${capacity} + position`)}, 0, ${vocabulary - 1});
        let logit = ${loadElement(shader, logits, "at")};
        ${storeElements(shader, scratch, "at", ["select(logit * draw.repetitionPenalty, logit / draw.repetitionPenalty, logit > 0.0)"])}
      }
      storageBarrier();
    }
    var checksum = 0u;
    var own = Choice(${lowest}, ${vocabulary - 1});
    ${eachToken} {
      let bits = ${shader.word(logits, "base + token")};
      let score = score_of(draw, base + token);
      let finite = ${magnitudeBits("score")} < ${INFINITY_BITS}u;
      checksum += (bits ^ (bits >> 15u)) * ((u32(token) * ${MIX_MULTIPLIERS[1]}u) | 1u);
      own = better(own, Choice(select(${floatLiteral(MAX_F32)}, score, finite), select(-1, token, finite)));
    }
    let best = ${bestOf}(own, thread);
    checksum = ${totalOf}(checksum, thread);
    var chosen = best.token;
    if (draw.temperature != 0.0) {
      var cut = 0u;
      for (var search = select(1, 0, draw.topK > 0 && draw.topK < ${vocabulary}); search < select(1, 2, draw.topP < 1.0); search++) {
        cut = find_cut(draw, base, thread, best.score, cut, search == 1);
      }
      if (draw.minP > 0.0) { cut = max(cut, rank_of(min(best.score, best.score + draw.temperature * log(draw.minP)))); }
      let stream = mix(mix(mix(u32(draw.seedLow) + ${MIX_OFFSET}u) ^ u32(draw.seedHigh)) + u32(draw.position));
      own = Choice(${lowest}, best.token);
      ${eachToken} {
        let score = score_of(draw, base + token);
        if (rank_of(score) >= cut) { own = better(own, Choice((score - best.score) / draw.temperature + gumbel(stream, token), token)); }
      }
      chosen = select(${bestOf}(own, thread).token, -1, best.token < 0);
    }
    if (thread == 0) {
      ${storeElements(
        shader,
        result,
        `group * ${CHOICE_FIELDS.length}`,
        CHOICE_FIELDS.map((field) => choice[field]),
      )}
    }`;
  return shader.finish(`// ${threads} threads choose among ${vocabulary} tokens.`, threads, main, (rows) => rows);
}
