# yaml-language-server: $schema=../schemas/plan.schema.json
# The fastest device that the machine has, but never a software adapter.
extends: default.yaml
device: { backend: auto, device: fastest }
fallback: []
device_policy:
  allow: [ "webgpu/gpu:0", cpu ]
