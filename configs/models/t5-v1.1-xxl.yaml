# `layers` counts the decoder's. The encoder sees as many tokens as the decoder.
layers: 24
hidden: 4096
ffn_hidden: 10240
heads: 64
vocab: 32128
dropout: true
layer_pattern: [attention+cross+mlp]
encoders:
  - {name: encoder, kind: text, layers: 24, hidden: 4096, ffn_hidden: 10240, heads: 64, gated_mlp: true, norm: rmsnorm}
numerics:
  norm_epsilon: 1.0e-06
  activation: gelu_tanh
  hidden_dropout: 0.1
  attention_dropout: 0.1
  rotary_share: 0
  attention_scale: 1
  unexpressed: [relative position biases]
