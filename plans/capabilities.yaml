# yaml-language-server: $schema=../schemas/plan.schema.json
# A GPU is used only if it has f16 shaders and large buffers.
extends: default.yaml
fallback: []
required_device_capabilities:
  features: [ shader-f16 ]
  limits: { maxStorageBufferBindingSize: 1073741824 }
