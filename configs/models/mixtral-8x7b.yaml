layers: 32
hidden: 4096
ffn_hidden: 14336
heads: 32
kv_heads: 8
vocab: 32000
moe: {experts: 8, top_k: 2, expert_ffn_hidden: 14336}
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  router_score: softmax
  router_normalized: true
  router_loss_weight: 0.02
