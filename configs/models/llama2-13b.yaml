layers: 40
hidden: 5120
ffn_hidden: 13824
heads: 40
vocab: 32000
# As Llama 2 7B's config.
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
