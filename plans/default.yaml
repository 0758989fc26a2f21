# yaml-language-server: $schema=../schemas/plan.schema.json
schema_version: 4
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: { backend: webgpu, device: "gpu:0" }
fallback:
  - { backend: cpu, device: "cpu:0" }
limits:
  context_tokens: 2048
generation:
  max_tokens: 256
