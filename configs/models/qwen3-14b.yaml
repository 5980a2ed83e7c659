layers: 40
hidden: 5120
ffn_hidden: 17408
heads: 40
kv_heads: 8
vocab: 151936
qk_norm: head
# From torchtitan 0.4.0's flavor.
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
