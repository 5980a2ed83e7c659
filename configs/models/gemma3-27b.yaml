# The language model, without its vision tower.
layers: 62
hidden: 5376
ffn_hidden: 21504
heads: 32
kv_heads: 16
head_dim: 128
vocab: 262208
tied_embeddings: true
qk_norm: head
post_norms: true
sliding_window: 1024
layer_pattern: [window+mlp, window+mlp, window+mlp, window+mlp, window+mlp, attention+mlp]
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: gelu_tanh
  init_std: 0.02
  rotary_scaling: {kind: linear, factor: 8}
  window_rotary_base: 10000
  zero_centered_norm: true
  attention_scale: 0.07715167498104596
  embedding_scale: 73.32121111929344
