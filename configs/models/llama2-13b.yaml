layers: 40
hidden: 5120
ffn_hidden: 13824
heads: 40
vocab: 32000
