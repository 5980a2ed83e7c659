layers: 64
hidden: 5120
ffn_hidden: 25600
heads: 64
kv_heads: 8
head_dim: 128
vocab: 151936
qk_norm: head
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
