layers: 32
hidden: 4096
ffn_hidden: 11008
heads: 32
vocab: 32000
