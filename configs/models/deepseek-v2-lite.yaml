layers: 27
hidden: 2048
ffn_hidden: 10944
heads: 16
vocab: 102400
moe: {experts: 64, top_k: 6, expert_ffn_hidden: 1408, shared_ffn_hidden: 2816, dense_layers: 1}
mla: {kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
