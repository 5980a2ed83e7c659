layers: 40
hidden: 5120
ffn_hidden: 17920
heads: 40
kv_heads: 10
vocab: 100352
numerics:
  rotary_base: 250000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
