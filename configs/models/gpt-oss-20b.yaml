layers: 24
hidden: 2880
ffn_hidden: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab: 201088
qkv_bias: true
attention_out_bias: true
attention_sinks: true
sliding_window: 128
moe: {experts: 32, top_k: 4, expert_ffn_hidden: 2880, bias: true}
layer_pattern: [window+moe, attention+moe]
