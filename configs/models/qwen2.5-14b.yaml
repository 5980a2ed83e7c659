layers: 48
hidden: 5120
ffn_hidden: 13824
heads: 40
kv_heads: 8
vocab: 152064
qkv_bias: true
