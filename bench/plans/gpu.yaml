schema_version: 4
device: { backend: webgpu, device: "gpu:0" }
# llama.cpp takes 512 prompt tokens in a step too.
limits: { context_tokens: 2304, prefill_chunk_tokens: 512 }
