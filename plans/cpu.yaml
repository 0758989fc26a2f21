# yaml-language-server: $schema=../schemas/plan.schema.json
# A server with no GPU.
extends: default.yaml
device: { backend: cpu, device: "cpu:0" }
fallback: []
weight_transformation: { mode: affine, bits: 8, group_size: 64 }
limits:
  threads: 2
