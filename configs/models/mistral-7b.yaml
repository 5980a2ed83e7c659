# Version 0.1. Later ones have no window.
layers: 32
hidden: 4096
ffn_hidden: 14336
heads: 32
kv_heads: 8
vocab: 32000
sliding_window: 4096
# From transformers' MistralConfig, with the epsilon of Megatron-Bridge 0.8.0.
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
