layers: 48
hidden: 2048
ffn_hidden: 6144
heads: 32
kv_heads: 4
head_dim: 128
vocab: 151936
qk_norm: head
moe: {experts: 128, top_k: 8, expert_ffn_hidden: 768}
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  router_score: softmax
  router_normalized: true
  router_loss_weight: 0.001
