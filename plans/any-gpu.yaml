# yaml-language-server: $schema=../schemas/plan.schema.json
# Checked against the limits that every WebGPU device has, with no GPU at hand.
extends: quantized.yaml
device_profile: profiles/webgpu-defaults.json
