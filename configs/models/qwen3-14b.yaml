layers: 40
hidden: 5120
ffn_hidden: 17408
heads: 40
kv_heads: 8
vocab: 151936
qk_norm: head
