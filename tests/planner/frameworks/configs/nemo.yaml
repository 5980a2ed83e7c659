run: {name: small}
trainer: {num_nodes: 2, devices: 4, precision: bf16-mixed}
model:
  micro_batch_size: 2
  global_batch_size: 64
  tensor_model_parallel_size: 2
  encoder_seq_length: 2048
  max_position_embeddings: ${.encoder_seq_length}
  num_layers: 12
  hidden_size: 1024
  ffn_hidden_size: ${multiply:3, ${training.model.hidden_size}}
  num_attention_heads: 16
  activation: fast-swiglu
  bias: false
  mcore_gpt: true
  fp8: false
  fp8_hybrid: true
  activations_checkpoint_granularity: full
  activations_checkpoint_method: block
  activations_checkpoint_num_layers: 3
  optim: {name: distributed_fused_adam, grad_sync_dtype: bf16}
  data:
    seq_length: ${model.encoder_seq_length}
    data_prefix: ${data_dir}/text
