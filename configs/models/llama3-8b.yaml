layers: 32
hidden: 4096
ffn_hidden: 14336
heads: 32
kv_heads: 8
vocab: 128256
# As Llama 3.1's config, which added the rotary scaling.
numerics:
  rotary_base: 500000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
