import fc from "fast-check";

/** Generators for the values of a plan's keys. Each is sound alone, and two may contradict each other. */

export type Values = fc.Arbitrary<unknown>;
type Fields = Record<string, Values>;

const { constant, constantFrom, boolean, oneof } = fc;
export const integer = (min: number, max: number): fc.Arbitrary<number> => fc.integer({ min, max });
const list = (item: Values, maxLength = 2): Values => fc.array(item, { maxLength });

/** A map with all of `required`, and any of `optional`. */
export const map = (required: Fields, optional: Fields = {}): fc.Arbitrary<Record<string, unknown>> =>
  fc.record({ ...required, ...optional }, { requiredKeys: Object.keys(required), noNullPrototype: true });

export const mode = (name: string, required: Fields = {}, optional: Fields = {}): Values =>
  map({ mode: constant(name), ...required }, optional);

/** As a number, or with a unit if the range holds a whole KiB. */
export function bytes(least: number, most: number): Values {
  const [first, last] = [Math.ceil(least / 1024), Math.floor(most / 1024)];
  const spelt = first <= last ? [integer(first, last).map((count) => `${count} KiB`)] : [];
  return oneof(integer(least, most), ...spelt);
}

export const share = constantFrom(0.05, 0.5, 1);

/** With the characters that YAML treats specially. */
export const text = fc
  .string({ unit: constantFrom(..."ab :#'\"\n\\é🙂-{&*"), minLength: 1, maxLength: 8 })
  .map((value) => `${value}x`);

const rarely = (common: Values, rare: Values): Values => oneof({ weight: 7, arbitrary: common }, rare);

export const residencyOf = (budget: Values): Values =>
  oneof(
    mode("fully_resident"),
    mode(
      "layerwise_host",
      { device_layer_window: integer(1, 4) },
      { device_budget_bytes: budget, host_budget_bytes: constant(null) },
    ),
    mode("dense_disk_stream", {
      device_budget_bytes: budget,
      host_budget_bytes: budget,
      host_lookahead: integer(1, 3),
      background_queue: integer(1, 3),
    }),
  );

export interface Scale {
  /** The least and the most bytes of a budget or a memory limit. */
  readonly memory: readonly [number, number];
  readonly maxContext: number;
}

/** The keys that mean something for any language model on one device. */
export function commonKeys(device: Values, { memory, maxContext }: Scale): Record<string, Values> {
  const override = map(
    { match: constantFrom("*", "*.0.*"), bits: constantFrom(4, 8, 16) },
    { group_size: constantFrom(16, 32) },
  );
  return {
    objectives: rarely(
      constant(null),
      map(
        {},
        {
          min_decode_tokens_per_second: constantFrom(0.1, 10, 1e6),
          max_first_token_seconds: constantFrom(1e-6, 1, 1e3),
          prompt_tokens: integer(1, maxContext),
        },
      ),
    ),
    fallback: list(device),
    device_policy: map(
      {},
      {
        deny: list(constantFrom("webgpu", "cpu"), 1),
        prefer: list(constantFrom("webgpu", "cpu/cpu:0")),
        strategy: constant("cost_model"),
      },
    ),
    weight_transformation: oneof(
      mode("preserve_checkpoint"),
      mode("mx_fp4"),
      mode(
        "affine",
        { bits: constantFrom(2, 3, 4, 5, 6, 8), group_size: constantFrom(16, 32, 64, 96) },
        { overrides: list(override) },
      ),
    ),
    max_cached_shards: integer(1, 4),
    residency: rarely(residencyOf(bytes(...memory)), constant(null)),
    required_device_capabilities: map(
      {},
      {
        exact_completion: boolean(),
        transfers: rarely(constant(false), constant(true)),
        features: rarely(constant([]), list(constantFrom("simd", "subgroups", "shader-f16"))),
        limits: rarely(
          constant({}),
          map({}, { maxBufferSize: integer(0, 2 ** 30), minStorageBufferOffsetAlignment: constantFrom(16, 256) }),
        ),
      },
    ),
    required_session_capabilities: map(
      {},
      { persistent_cache: boolean(), output_observation: boolean(), activation_inspection: boolean() },
    ),
    limits: map(
      {},
      {
        context_tokens: rarely(integer(2, maxContext), constant(1)),
        prefill_chunk_tokens: oneof(integer(1, 9), integer(10, 300)),
        kv_dtype: constantFrom("f32", "f16", "q8"),
        device_memory_bytes: bytes(...memory),
        host_memory_bytes: bytes(...memory),
        threads: integer(1, 3),
      },
    ),
    generation: map(
      {},
      {
        temperature: constantFrom(0, 0.7, 3),
        top_k: integer(0, 400),
        top_p: share,
        min_p: share,
        repetition_penalty: constantFrom(0.5, 1.3),
        presence_penalty: constantFrom(-0.5, 0, 1.5),
        frequency_penalty: constantFrom(0, 0.25),
        logit_bias: constantFrom({}, { 3: -100, 7: 2.5 }),
        on_overflow: constantFrom("refuse", "drop_oldest"),
        max_tokens: integer(1, 6),
        stop: oneof(text, list(text)),
        seed: fc.maxSafeNat(),
      },
    ),
    compile: map(
      {},
      {
        fusion: rarely(constant(true), constant(false)),
        assert_fusion_clean: boolean(),
        arena_alignment: constantFrom(1, 16, 256, 256, 1024),
        kernel_dispatch: constantFrom("prefer_native", "force_native", "force_common"),
        cache_capacity: integer(1, 3),
        mode: constantFrom("eager", "lazy"),
      },
    ),
    inspect: list(
      rarely(
        constantFrom("embedding", "layers.0", "layers.1.attention", "layers.1.mlp", "final_norm"),
        constant("layers.2"),
      ),
    ),
  };
}

/** The keys that only some models or machines can honour, and that name no other file. */
export function furtherKeys(device: Values): Record<string, Values> {
  return {
    topology: map({}, { tensor: integer(1, 3), pipeline: integer(1, 3), expert: constant(null), data: integer(1, 2) }),
    expert_device: device,
    media: map({}, { images: map({}, { max_count: integer(1, 4), max_tokens: integer(1, 300) }) }),
    expert_cache: map(
      {},
      {
        scratch_bytes: constant("64 MiB"),
        prefill_bank_bytes: bytes(1024, 2 ** 26),
        eviction_policy: constant("least_frequently_used"),
      },
    ),
    drafting: oneof(mode("disabled"), mode("prompt_lookup", { max_draft_tokens: integer(1, 8) })),
  };
}
