import type { AttentionBlock } from "../../graph/blocks/attention.js";
import type { DeltaBlock } from "../../graph/blocks/delta.js";
import type { ExpertsBlock } from "../../graph/blocks/experts.js";
import type { MlpBlock } from "../../graph/blocks/mlp.js";
import type { Norm, Projection, Rotary, Weight } from "../../graph/blocks/parts.js";
import type { Rope } from "../rope.js";
import type { Extent, Part, WeightCatalog } from "../weights.js";
import type { DecoderConfig } from "./decoder-config.js";

/** What holds for all of a family's layers. */
export interface LayerStyle {
  /** Safetensors hold the norms' weights less 1. GGUF holds them whole. */
  readonly zeroCentred?: boolean;
  /** A block has a norm after it, as well as before. */
  readonly postNorms?: boolean;
  /** GGUF holds the rows of Q and K permuted, so that the two values of a rotated pair are neighbours. */
  readonly permutedInGguf?: boolean;
}

export interface AttentionOptions {
  readonly rope: Rope;
  readonly window?: number;
  /** Default: by the head size. */
  readonly scale?: number;
  readonly bias?: boolean;
  /** Default: as `bias`. */
  readonly outputBias?: boolean;
  readonly headNorms?: boolean;
  /** Each head's query is followed by a gate for its output. */
  readonly gated?: boolean;
}

export interface DeltaSizes {
  readonly keyHeads: number;
  readonly heads: number;
  readonly keySize: number;
  readonly valueSize: number;
  readonly taps: number;
}

export interface ExpertOptions {
  readonly experts: number;
  readonly active: number;
  readonly width: number;
  readonly renormalize: boolean;
}

/** A tensor's name within its layer: in safetensors, and in GGUF. */
type Name = readonly [safetensors: string, gguf: string];

/** The stored tensor that holds a projection, and which part of it does. */
type Place = readonly [name: string, part?: Part];

const ROPE_DIVISORS = "rope_freqs.weight";

export function rmsNorm(
  config: DecoderConfig,
  weights: WeightCatalog,
  name: string,
  extent: Extent,
  zeroCentred = false,
): Norm {
  return {
    kind: "rms_norm",
    epsilon: config.common.rms_norm_eps,
    weight: weights.take(`${name}.weight`, [extent]),
    zeroCentred: zeroCentred && !weights.isGguf,
  };
}

/** Builds the blocks of one layer, from whichever names and fusions the checkpoint has. */
export class Layer {
  readonly index: number;
  /** The context that the layer's RoPE stretches the model's to. */
  contextTokens = 0;
  readonly #config: DecoderConfig;
  readonly #weights: WeightCatalog;
  readonly #style: LayerStyle;
  readonly #prefix: string;
  readonly #hidden: Extent;

  constructor(config: DecoderConfig, weights: WeightCatalog, style: LayerStyle, root: string, index: number) {
    this.index = index;
    this.#config = config;
    this.#weights = weights;
    this.#style = style;
    this.#prefix = weights.isGguf ? `blk.${index}.` : `${root}layers.${index}.`;
    this.#hidden = ["hidden", config.common.hidden_size];
  }

  attention({ rope, window, scale, bias, outputBias = bias, headNorms, gated }: AttentionOptions): AttentionBlock {
    const { kvHeads, headSize, common } = this.#config;
    const heads = common.num_attention_heads;
    const queries: Extent = ["heads", heads * headSize];
    const keys: Extent = ["kv_heads", kvHeads * headSize];
    const norms = this.#mixerNorms();
    const [query, key, value] = this.#joined(
      ["self_attn.qkv_proj", "attn_qkv"],
      [
        [["self_attn.q_proj", "attn_q"], gated ? 2 * queries[1] : queries[1]],
        [["self_attn.k_proj", "attn_k"], keys[1]],
        [["self_attn.v_proj", "attn_v"], keys[1]],
      ],
    );
    const ofEachHead = (start: number): Projection =>
      this.#project(
        [query[0], { of: query[1]?.of ?? 2 * queries[1], start, run: headSize, stride: 2 * headSize }],
        queries,
        bias,
      );
    const headNorm = (name: Name): Norm => this.#norm(name, ["head_size", headSize]);
    return {
      kind: "attention",
      ...this.#named("attention"),
      ...norms,
      ...(gated
        ? { query: ofEachHead(0), gate: ofEachHead(headSize) }
        : { query: this.#project(query, queries, bias) }),
      key: this.#project(key, keys, bias),
      value: this.#project(value, keys, bias),
      ...(headNorms
        ? {
            queryNorm: headNorm(["self_attn.q_norm", "attn_q_norm"]),
            keyNorm: headNorm(["self_attn.k_norm", "attn_k_norm"]),
          }
        : {}),
      output: this.#weights.projection(
        this.#name(["self_attn.o_proj", "attn_output"]),
        this.#hidden,
        queries,
        outputBias,
      ),
      heads,
      scale: scale ?? headSize ** -0.5,
      rotary: this.#rotary(rope),
      state: { kind: "kv", heads: kvHeads, headSize, window },
    };
  }

  /** GGUF holds the rate itself, and the value heads in the order that tiles them over the key heads. */
  delta({ keyHeads, heads, keySize, valueSize, taps }: DeltaSizes): DeltaBlock {
    const weights = this.#weights;
    const { isGguf } = weights;
    const values: Extent = ["heads", heads * valueSize];
    const channels: Extent = ["channels", 2 * keyHeads * keySize + values[1]];
    const perHead: Extent = ["heads", heads];
    const norms = this.#mixerNorms();
    const [mixed, gate] = this.#joined(
      ["", "attn_qkv_gate"],
      [
        [["linear_attn.in_proj_qkv", "attn_qkv"], channels[1]],
        [["linear_attn.in_proj_z", "attn_gate"], values[1]],
      ],
    );
    const [strength, step] = this.#joined(
      ["", "ssm_beta_alpha"],
      [
        [["linear_attn.in_proj_b", "ssm_beta"], heads],
        [["linear_attn.in_proj_a", "ssm_alpha"], heads],
      ],
    );
    return {
      kind: "delta",
      ...this.#named("attention"),
      ...norms,
      mixed: this.#project(mixed, channels),
      convolution: weights.take(
        this.#name(["linear_attn.conv1d.weight", "ssm_conv1d.weight"]),
        [channels, ["taps", taps]],
        {
          stored: isGguf ? undefined : [channels[1], 1, taps],
        },
      ),
      strength: this.#project(strength, perHead),
      step: {
        ...this.#project(step, perHead),
        bias: weights.take(this.#name(["linear_attn.dt_bias", "ssm_dt.bias"]), [perHead]),
      },
      rate: weights.take(this.#name(["linear_attn.A_log", "ssm_a"]), [perHead]),
      rateIsLogarithm: !isGguf,
      gate: this.#project(gate, values),
      outputNorm: rmsNorm(this.#config, weights, this.#name(["linear_attn.norm", "ssm_norm"]), [
        "head_size",
        valueSize,
      ]),
      output: weights.projection(this.#name(["linear_attn.out_proj", "ssm_out"]), this.#hidden, values),
      keyHeads,
      tiled: isGguf,
      state: { kind: "recurrent", heads, keySize, valueSize },
    };
  }

  mlp(bias = false): MlpBlock {
    const { intermediate_size: width, hidden_act: activation } = this.#config.common;
    const mlp: Extent = ["mlp", width];
    const norms = this.#mlpNorms();
    // GGUF names the joined matrix as it does the second half alone.
    const isJoined = !this.#has(["mlp.gate_proj", "ffn_gate"]);
    const [gate, up] = this.#joined(
      ["mlp.gate_up_proj", isJoined ? "ffn_up" : ""],
      [
        [["mlp.gate_proj", "ffn_gate"], width],
        [["mlp.up_proj", "ffn_up"], width],
      ],
    );
    return {
      kind: "mlp",
      ...this.#named("mlp"),
      ...norms,
      activation,
      gate: this.#project(gate, mlp, bias),
      up: this.#project(up, mlp, bias),
      down: this.#weights.projection(this.#name(["mlp.down_proj", "ffn_down"]), this.#hidden, mlp, bias),
    };
  }

  /** A checkpoint has a matrix for each expert, or a stack of them for each use, or gate and up in one stack. */
  experts({ experts, active, width, renormalize }: ExpertOptions): ExpertsBlock {
    const weights = this.#weights;
    const norms = this.#mlpNorms();
    const home = this.#has(["block_sparse_moe.gate", ""]) ? "block_sparse_moe" : "mlp";
    const inward = [["experts", experts], ["mlp", width], this.#hidden] as const;
    const joined = this.#name([`${home}.experts.gate_up_proj`, "ffn_gate_up_exps.weight"]);
    const stack = (use: "gate" | "up" | "down", olderName: string): Weight => {
      const extents = use === "down" ? ([inward[0], inward[2], inward[1]] as const) : inward;
      if (use !== "down" && weights.has(joined)) {
        return weights.take(joined, extents, {
          part: { of: 2 * width, start: use === "up" ? width : 0, run: width, stride: 2 * width },
        });
      }
      const whole = this.#name([`${home}.experts.${use}_proj`, `ffn_${use}_exps.weight`]);
      if (weights.isGguf || weights.has(whole)) return weights.take(whole, extents);
      const own = this.#has([`${home}.experts.0.${olderName}`, ""]) ? olderName : `${use}_proj`;
      return weights.stack((expert) => `${this.#prefix}${home}.experts.${expert}.${own}.weight`, extents);
    };
    return {
      kind: "experts",
      ...this.#named("mlp"),
      ...norms,
      router: weights.take(this.#name([`${home}.gate.weight`, "ffn_gate_inp.weight"]), [inward[0], this.#hidden]),
      active,
      renormalize,
      activation: this.#config.common.hidden_act,
      gate: stack("gate", "w1"),
      up: stack("up", "w3"),
      down: stack("down", "w2"),
    };
  }

  #named(block: string): { name: string; layer: number } {
    return { name: `layers.${this.index}.${block}`, layer: this.index };
  }

  #name(name: Name): string {
    return this.#prefix + name[this.#weights.isGguf ? 1 : 0];
  }

  #has(name: Name): boolean {
    return this.#weights.has(`${this.#name(name)}.weight`);
  }

  #norm(name: Name, extent = this.#hidden): Norm {
    return rmsNorm(this.#config, this.#weights, this.#name(name), extent, this.#style.zeroCentred);
  }

  #mixerNorms(): { norm: Norm; postNorm?: Norm } {
    const norm = this.#norm(["input_layernorm", "attn_norm"]);
    return this.#style.postNorms
      ? { norm, postNorm: this.#norm(["post_attention_layernorm", "post_attention_norm"]) }
      : { norm };
  }

  #mlpNorms(): { norm: Norm; postNorm?: Norm } {
    if (this.#style.postNorms) {
      return {
        norm: this.#norm(["pre_feedforward_layernorm", "ffn_norm"]),
        postNorm: this.#norm(["post_feedforward_layernorm", "post_ffw_norm"]),
      };
    }
    return {
      norm: this.#norm([
        "post_attention_layernorm",
        this.#has(["", "post_attention_norm"]) ? "post_attention_norm" : "ffn_norm",
      ]),
    };
  }

  /** Where each of these projections is: in `whole`, one after another, if the checkpoint has that, or else on its own. */
  #joined(whole: Name, members: readonly (readonly [Name, number])[]): Place[] {
    if (!this.#has(whole)) return members.map(([name]) => [this.#name(name)]);
    const before = (count: number): number => members.slice(0, count).reduce((sum, [, outputs]) => sum + outputs, 0);
    return members.map((_, index) => [this.#name(whole), { of: before(members.length), start: before(index) }]);
  }

  #project([name, part]: Place, outputs: Extent, biased = false): Projection {
    return this.#weights.projection(name, outputs, this.#hidden, biased, { part });
  }

  #rotary({ contextTokens = 0, ...rotary }: Rope): Rotary {
    const weights = this.#weights;
    this.contextTokens = contextTokens;
    // GGUF holds Llama 3's scaling as the divisors that it leads to.
    const frequencies =
      weights.isGguf && weights.has(ROPE_DIVISORS)
        ? { ...rotary.frequencies, divisors: ROPE_DIVISORS }
        : rotary.frequencies;
    for (const { values, divisors } of [frequencies, rotary.long?.frequencies ?? frequencies]) {
      if (divisors !== undefined) weights.take(divisors, [["head_size", values.length]]);
    }
    return { ...rotary, frequencies, ...(weights.isGguf && this.#style.permutedInGguf ? { adjacent: true } : {}) };
  }
}
