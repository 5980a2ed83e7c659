layers: 80
hidden: 8192
ffn_hidden: 28672
heads: 64
kv_heads: 8
vocab: 128256
# As Llama 3.1's config, which added the rotary scaling.
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
