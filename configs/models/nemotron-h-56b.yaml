layers: 118
hidden: 8192
ffn_hidden: 32768
heads: 64
kv_heads: 8
vocab: 131072
gated_mlp: false
mamba: {heads: 256, head_dim: 64, state_dim: 256, groups: 8}
layer_pattern: [
  mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba,
  attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp,
  mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention,
  mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp,
  mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba,
  mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp,
  mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp]
numerics:
  norm_epsilon: 1.0e-05
  activation: squared_relu
  init_std: 0.02
  rotary_share: 0
