layers: 28
hidden: 3072
ffn_hidden: 8192
heads: 24
kv_heads: 8
vocab: 128256
tied_embeddings: true
