layers: 32
hidden: 4096
ffn_hidden: 11008
heads: 32
vocab: 32000
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
