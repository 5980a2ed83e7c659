layers: 36
hidden: 4096
ffn_hidden: 12288
heads: 32
kv_heads: 8
vocab: 151936
qk_norm: head
