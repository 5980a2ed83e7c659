layers: 16
hidden: 2048
ffn_hidden: 8192
heads: 32
kv_heads: 8
vocab: 128256
tied_embeddings: true
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  rotary_scaling: {kind: llama3, factor: 32, original_positions: 8192}
