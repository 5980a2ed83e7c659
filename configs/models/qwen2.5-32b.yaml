layers: 64
hidden: 5120
ffn_hidden: 27648
heads: 40
kv_heads: 8
vocab: 152064
qkv_bias: true
