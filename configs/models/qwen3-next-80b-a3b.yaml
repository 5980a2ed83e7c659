layers: 48
hidden: 2048
ffn_hidden: 5120
heads: 16
kv_heads: 2
head_dim: 256
vocab: 151936
qk_norm: head
attention_gate: true
moe: {experts: 512, top_k: 10, expert_ffn_hidden: 512, shared_ffn_hidden: 512, shared_gate: true}
linear_attention: {key_heads: 16, value_heads: 32, key_head_dim: 128, value_head_dim: 128}
layer_pattern: [linear+moe, linear+moe, linear+moe, attention+moe]
# From its config, and the loss's scope from Megatron-Bridge 0.8.0.
numerics:
  rotary_base: 10000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  router_score: softmax
  router_normalized: true
  router_loss_weight: 0.001
  rotary_share: 0.25
  zero_centered_norm: true
  router_loss_scope: global_batch
