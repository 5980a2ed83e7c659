layers: 61
hidden: 7168
ffn_hidden: 18432
heads: 128
vocab: 129280
moe: {experts: 256, top_k: 8, expert_ffn_hidden: 2048, shared_ffn_hidden: 2048, dense_layers: 3, balancing: bias,
      groups: 8, top_groups: 4}
mla: {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
mtp_layers: 1
# From its config, and the losses from Megatron-Bridge 0.8.0.
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  router_score: sigmoid
  router_normalized: true
  rotary_scaling: {kind: yarn, factor: 40, original_positions: 4096, mscale_all_dim: 1}
  router_scale: 2.5
  router_loss_weight: 0.0001
  router_loss_scope: sequence
  mtp_loss_weight: 0.1
