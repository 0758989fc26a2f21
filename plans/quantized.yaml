# yaml-language-server: $schema=../schemas/plan.schema.json
# The default plan with 4-bit weights, held to a memory budget.
extends: default.yaml
weight_transformation: { mode: affine, bits: 4, group_size: 64 }
limits:
  device_memory_bytes: 167772160 # 160 MiB
