layers: 48
hidden: 2048
ffn_hidden: 5120
heads: 16
kv_heads: 2
head_dim: 256
vocab: 151936
qk_norm: head
attention_gate: true
moe: {experts: 512, top_k: 10, expert_ffn_hidden: 512, shared_ffn_hidden: 512, shared_gate: true}
linear_attention: {key_heads: 16, value_heads: 32, key_head_dim: 128, value_head_dim: 128}
layer_pattern: [linear+moe, linear+moe, linear+moe, attention+moe]
