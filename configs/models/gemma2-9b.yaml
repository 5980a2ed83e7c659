layers: 42
hidden: 3584
ffn_hidden: 14336
heads: 16
kv_heads: 8
head_dim: 256
vocab: 256000
tied_embeddings: true
post_norms: true
sliding_window: 4096
layer_pattern: [window+mlp, attention+mlp]
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-06
  activation: gelu_tanh
  init_std: 0.02
  zero_centered_norm: true
  attention_softcap: 50
  logit_softcap: 30
  embedding_scale: 59.86651818838306
