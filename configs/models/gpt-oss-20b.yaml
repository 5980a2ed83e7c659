layers: 24
hidden: 2880
ffn_hidden: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab: 201088
qkv_bias: true
attention_out_bias: true
attention_sinks: true
sliding_window: 128
moe: {experts: 32, top_k: 4, expert_ffn_hidden: 2880, bias: true}
layer_pattern: [window+moe, attention+moe]
# From its config. Megatron-Bridge 0.8.0 trains it without a balancing loss, where the config's weight is 0.9.
numerics:
  rotary_base: 150000
  norm_epsilon: 1.0e-05
  activation: quick_gelu
  init_std: 0.02
  router_score: softmax
  router_normalized: true
  router_loss_weight: 0
  rotary_scaling: {kind: yarn, factor: 32, original_positions: 4096, truncate: false}
  activation_limit: 7
  gate_offset: 1
