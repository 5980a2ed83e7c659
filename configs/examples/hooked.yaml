# `conv` is defined in hook.py: planner estimate hooked.yaml --hook hook.py
model:
  name: conv-hybrid
  layers: 24
  hidden: 4096
  ffn_hidden: 14336
  heads: 32
  kv_heads: 8
  vocab: 128256
  layer_pattern: [conv+mlp, conv+mlp, attention+mlp]
cluster: {device: h100, gpus: 8}
job: {seq_len: 4096, global_batch: 64}
strategy: {tp: 2, pp: 2}
