layers: 80
hidden: 8192
ffn_hidden: 29568
heads: 64
kv_heads: 8
vocab: 152064
qkv_bias: true
