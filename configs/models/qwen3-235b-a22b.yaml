layers: 94
hidden: 4096
ffn_hidden: 12288
heads: 64
kv_heads: 4
head_dim: 128
vocab: 151936
qk_norm: head
moe: {experts: 128, top_k: 8, expert_ffn_hidden: 1536}
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  router_score: softmax
  router_normalized: true
  router_loss_weight: 0.001
