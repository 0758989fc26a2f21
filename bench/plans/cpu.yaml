schema_version: 4
model: ../models/135m
device: { backend: cpu, device: "cpu:0" }
weight_transformation: { mode: affine, bits: 4, group_size: 32 }
limits: { context_tokens: 512 }
