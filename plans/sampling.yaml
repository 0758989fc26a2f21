# yaml-language-server: $schema=../schemas/plan.schema.json
# Sampled replies, the same on every run.
extends: default.yaml
generation:
  temperature: 0.7
  top_p: 0.9
  repetition_penalty: 1.1
  seed: 1
