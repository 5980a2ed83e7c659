layers: 92
hidden: 5120
ffn_hidden: 12288
heads: 96
kv_heads: 8
head_dim: 128
vocab: 151552
qkv_bias: true
qk_norm: head
moe: {experts: 160, top_k: 8, expert_ffn_hidden: 1536, shared_ffn_hidden: 1536, dense_layers: 3, balancing: bias}
mtp_layers: 1
# From its config, and the losses from Megatron-Bridge 0.8.0.
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-05
  activation: silu
  init_std: 0.02
  router_score: sigmoid
  router_normalized: true
  rotary_share: 0.5
  router_scale: 2.5
  router_loss_weight: 0.001
  router_loss_scope: sequence
  mtp_loss_weight: 0.3
