layers: 56
hidden: 6144
ffn_hidden: 16384
heads: 48
kv_heads: 8
vocab: 32000
moe: {experts: 8, top_k: 2, expert_ffn_hidden: 16384}
