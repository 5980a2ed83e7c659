layers: 61
hidden: 7168
ffn_hidden: 18432
heads: 64
vocab: 163840
moe: {experts: 384, top_k: 8, expert_ffn_hidden: 2048, shared_ffn_hidden: 2048, dense_layers: 1, balancing: bias}
mla: {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
# From torchtitan 0.4.0 and Megatron-Bridge 0.8.0. The epsilon and the rotary scaling are left to your checkpoint's
# config.
numerics:
  rotary_base: 50000
  activation: silu
  router_score: sigmoid
  router_normalized: true
  router_scale: 2.827
  router_loss_weight: 0.001
  router_loss_scope: sequence
