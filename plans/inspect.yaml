# yaml-language-server: $schema=../schemas/plan.schema.json
# Hidden states come back with each reply.
extends: default.yaml
inspect: [ embedding, layers.1, final_norm ]
