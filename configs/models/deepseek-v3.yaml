layers: 61
hidden: 7168
ffn_hidden: 18432
heads: 128
vocab: 129280
moe: {experts: 256, top_k: 8, expert_ffn_hidden: 2048, shared_ffn_hidden: 2048, dense_layers: 3}
mla: {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
mtp_layers: 1
