layers: 126
hidden: 16384
ffn_hidden: 53248
heads: 128
kv_heads: 8
vocab: 128256
# From torchtitan 0.4.0's flavor.
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  rotary_scaling: {kind: llama3, factor: 8, original_positions: 8192}
