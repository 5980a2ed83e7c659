# Version 0.1. Later ones have no window.
layers: 32
hidden: 4096
ffn_hidden: 14336
heads: 32
kv_heads: 8
vocab: 32000
sliding_window: 4096
