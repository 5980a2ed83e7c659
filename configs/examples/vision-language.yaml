# A frozen vision tower and a trained projector ahead of a language model: planner estimate vision-language.yaml
model:
  name: my-vlm
  layers: 32
  hidden: 4096
  ffn_hidden: 14336
  heads: 32
  kv_heads: 8
  vocab: 128256
  encoders:  # four images of 576 patches in each sequence
    - {name: vision, layers: 24, hidden: 1024, ffn_hidden: 4096, heads: 16, input_width: 588, bias: true,
       tokens: 2304, attention_span: 576, frozen: true}
    - {name: projector, kind: projector, input_width: 1024, ffn_hidden: 4096, hidden: 4096, tokens: 2304}
cluster: {device: h100, gpus: 8}
job: {seq_len: 4096, global_batch: 64}
strategy: {tp: 2, pp: 2, layers_per_stage: [16, 16], encoder_layers_per_stage: [25, 0]}
