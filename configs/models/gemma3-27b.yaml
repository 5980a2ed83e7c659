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
