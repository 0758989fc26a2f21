# yaml-language-server: $schema=../schemas/plan.schema.json
# A tiny model that comes with planrun. All that it can write is plans.
schema_version: 4
model: ../examples/plan-writer
device: { backend: webgpu, device: "gpu:0" }
fallback:
  - { backend: cpu, device: "cpu:0" }
