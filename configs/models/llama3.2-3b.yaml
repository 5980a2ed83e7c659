layers: 28
hidden: 3072
ffn_hidden: 8192
heads: 24
kv_heads: 8
vocab: 128256
tied_embeddings: true
# From torchtitan 0.4.0's flavor.
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  rotary_scaling: {kind: llama3, factor: 32, original_positions: 8192}
