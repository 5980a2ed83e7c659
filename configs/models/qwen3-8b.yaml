layers: 36
hidden: 4096
ffn_hidden: 12288
heads: 32
kv_heads: 8
vocab: 151936
qk_norm: head
# From torchtitan 0.4.0's flavor.
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
