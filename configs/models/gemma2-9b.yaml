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
