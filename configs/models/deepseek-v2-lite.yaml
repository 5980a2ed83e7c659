layers: 27
hidden: 2048
ffn_hidden: 10944
heads: 16
vocab: 102400
moe: {experts: 64, top_k: 6, expert_ffn_hidden: 1408, shared_ffn_hidden: 2816, dense_layers: 1}
mla: {kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
numerics:
  rotary_base: 10000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  router_score: softmax
  router_normalized: false
  router_loss_weight: 0.001
  rotary_scaling: {kind: yarn, factor: 40, original_positions: 4096, mscale: 0.707, mscale_all_dim: 0.707}
  router_loss_scope: sequence
