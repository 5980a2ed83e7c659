# A layer known only by its costs on one device: planner estimate measured-layer.yaml
# The costs here only show the form. Time your own layer on the device that you plan for.
model:
  name: with-retrieval
  layers: 24
  hidden: 4096
  ffn_hidden: 14336
  heads: 32
  kv_heads: 8
  vocab: 128256
  layer_pattern: [attention+mlp, attention+mlp, attention+retrieval+mlp]
  measured_layers:
    - {name: retrieval, tokens: 4096, forward_s: 0.002, backward_s: 0.004, saved_bytes: 3.0e+8, parameters: 5.0e+7}
cluster: {device: h100, gpus: 8}
job: {seq_len: 4096, global_batch: 64}
strategy: {tp: 2, pp: 2}
