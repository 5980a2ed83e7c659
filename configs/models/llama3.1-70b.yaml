layers: 80
hidden: 8192
ffn_hidden: 28672
heads: 64
kv_heads: 8
vocab: 128256
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  rotary_scaling: {kind: llama3, factor: 8, original_positions: 8192}
