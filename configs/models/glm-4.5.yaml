layers: 92
hidden: 5120
ffn_hidden: 12288
heads: 96
kv_heads: 8
head_dim: 128
vocab: 151552
qkv_bias: true
qk_norm: head
moe: {experts: 160, top_k: 8, expert_ffn_hidden: 1536, shared_ffn_hidden: 1536, dense_layers: 3}
mtp_layers: 1
