/** Every code that a diagnostic can have, and what it means. docs/diagnostics.md is generated from this. */
export const CODES = {
  file_unreadable: "A plan, profile or template is missing, too large, or not UTF-8 or UTF-16 text.",
  too_large: "The plan's text is larger than 1 MiB.",
  too_deep: "The plan nests deeper than 64 levels, or its aliases form a cycle.",
  too_many_faults: "There are more faults than the 100 that are shown.",
  empty_file: "The file holds no document.",
  several_documents: "The file holds more than one YAML document.",
  syntax: "The text is neither YAML nor JSON, or its aliases expand too far.",
  repeated_key: "A map has the same key twice.",
  extends_invalid: "The base plan cannot be read, extends the plan in turn, or lies more than 16 bases deep.",
  unknown_version: "`schema_version` is not one that this planrun reads.",
  old_version: "The plan was migrated from an older version. `planrun fmt` rewrites it.",
  unknown_key: "The format has no such key. Keys are case-sensitive.",
  unsupported_key: "A key of eredu's plans that planrun does not implement.",
  missing_key: "A required key is absent.",
  invalid_type: "A value is of the wrong type.",
  invalid_value: "A value is out of range, or is not one of those allowed.",
  conflict: "Two settings contradict each other.",
  no_effect: "A setting does nothing, given the others.",
  policy_violation: "The plan breaks the JSON Schema given with `--policy`.",
  unknown_backend:
    "planrun has no such backend. It is a warning until the device stage, since other engines share the format.",
  unknown_device: "No machine could have a device of this name.",
  unsupported: "The format defines this setting, and the engine cannot honour it for this model or at this size.",
  profile_invalid: "A profile is not JSON, or breaks its schema.",
  device_absent: "The machine or profile does not have the device.",
  device_excluded: "`device_policy` or the environment rules the device out.",
  device_skipped: "A device of the chain cannot run the plan, and a later one can.",
  capability_missing: "The device or session lacks a capability that the plan states or implies.",
  feature_missing: "The device lacks a required feature.",
  limit_unmet: "A limit of the device is below what the plan requires, or is not known.",
  model_missing: "The model stage was asked for, and no model is named.",
  model_not_found: "The model, its revision or one of its files does not exist, or there are several candidates.",
  model_unsupported: "The model's architecture, a setting of it or its file format is not one that planrun runs.",
  model_corrupt: "A file of the model is damaged, or disagrees with its config.",
  hub_unreachable: "The hub or server did not answer as it should, and the cache has no copy.",
  hub_denied: "The model is gated or private, and no token grants access.",
  download_failed: "A download was cut, was damaged or could not be saved.",
  lock_invalid: "`planrun.lock` is missing, cut short or edited.",
  lock_mismatch: "A file of the model differs from the lock, or the lock has no entry for the model.",
  version_too_new: "A later planrun wrote the profile, lock or record.",
  context_too_long: "`limits.context_tokens` is beyond what the model was made for.",
  already_packed: "`weight_transformation` is set, and the checkpoint is already quantized another way.",
  unknown_activation: "`inspect` names an activation that the model does not have.",
  no_predictor: "`drafting.mode` is `embedded`, and the checkpoint has no multi-token-prediction layer.",
  vocabulary_mismatch: "The drafter's tokens are not the model's.",
  no_experts: "`expert_cache` is set, and the model has no routed experts.",
  split_invalid:
    "The model has too few layers, heads, experts or quantization blocks for the topology, or cannot be split along that axis.",
  world_mismatch: "The topology's ranks are not as many as the launcher started.",
  unknown_dim: "`limits.dims` names a dim that the model does not have.",
  graph_invalid: "A tensor graph is malformed, or its shapes do not agree at `limits.dims`.",
  input_invalid: "A graph's params do not match it.",
  does_not_fit: "A tensor is larger than the device can bind, or `assert_fusion_clean` found a fusion turned down.",
  over_budget:
    "The plan needs more memory than its limit, or than the machine has. The message gives the least that would do.",
} as const;

export type DiagnosticCode = keyof typeof CODES;

export function isDiagnosticCode(code: string): code is DiagnosticCode {
  return Object.hasOwn(CODES, code);
}
