layers: 28
hidden: 3584
ffn_hidden: 18944
heads: 28
kv_heads: 4
vocab: 152064
qkv_bias: true
