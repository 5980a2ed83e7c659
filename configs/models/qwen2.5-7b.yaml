layers: 28
hidden: 3584
ffn_hidden: 18944
heads: 28
kv_heads: 4
vocab: 152064
qkv_bias: true
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
