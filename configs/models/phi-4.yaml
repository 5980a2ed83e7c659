layers: 40
hidden: 5120
ffn_hidden: 17920
heads: 40
kv_heads: 10
vocab: 100352
