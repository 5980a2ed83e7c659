layers: 80
hidden: 8192
ffn_hidden: 28672
heads: 64
kv_heads: 8
vocab: 32000
# As Llama 2 7B's config.
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
