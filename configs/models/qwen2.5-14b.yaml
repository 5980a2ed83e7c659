layers: 48
hidden: 5120
ffn_hidden: 13824
heads: 40
kv_heads: 8
vocab: 152064
qkv_bias: true
# As Qwen2.5 7B's config. Take the norm's epsilon from your own.
numerics:
  rotary_base: 1000000
  activation: silu
  init_std: 0.02
