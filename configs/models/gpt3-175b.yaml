layers: 96
hidden: 12288
ffn_hidden: 49152
heads: 96
vocab: 50257
gated_mlp: false
tied_embeddings: true
norm: layernorm
dropout: true
qkv_bias: true
attention_out_bias: true
mlp_bias: true
learned_positions: 2048
# From Megatron-Bridge 0.8.0's recipe.
numerics:
  norm_epsilon: 1.0e-05
  activation: gelu
