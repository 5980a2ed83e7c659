layers: 16
hidden: 2048
ffn_hidden: 8192
heads: 32
kv_heads: 8
vocab: 128256
tied_embeddings: true
