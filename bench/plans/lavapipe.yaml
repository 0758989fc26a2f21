schema_version: 4
device: { backend: webgpu, device: "software:0" }
limits: { context_tokens: 2304 }
