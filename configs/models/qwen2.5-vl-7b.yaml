# Each sequence holds one image of 4,096 patches (896 x 896 pixels), which become 1,024 tokens.
layers: 28
hidden: 3584
ffn_hidden: 18944
heads: 28
kv_heads: 4
vocab: 152064
qkv_bias: true
encoders:
  - {name: vision, layers: 32, hidden: 1280, ffn_hidden: 3420, heads: 16, tokens: 4096, input_width: 1176,
     attention_span: 64, full_attention_layers: [7, 15, 23, 31], gated_mlp: true, norm: rmsnorm, bias: true}
  - {name: projector, kind: projector, hidden: 3584, ffn_hidden: 5120, input_width: 5120, tokens: 1024, bias: true}
numerics:
  rotary_base: 1000000
  norm_epsilon: 1.0e-06
  activation: silu
  init_std: 0.02
  unexpressed: [rotary sections for an image's axes]
