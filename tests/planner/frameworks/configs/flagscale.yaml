system:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  disable_bias_linear: true
  use_distributed_optimizer: true
  precision: {bf16: true, attention_softmax_in_fp32: true}
  logging: {log_interval: 1, wandb_project: "${experiment.exp_name}"}
  recompute: {recompute_granularity: full, recompute_method: block, recompute_num_layers: 2}
model:
  num_layers: 8
  hidden_size: 1024
  num_attention_heads: 16
  seq_length: 2048
  position_embedding_type: rope
  micro_batch_size: 2
  global_batch_size: 64
  optimizer:
    weight_decay: 0.1
    lr_scheduler: {lr: 1.0e-4, lr_decay_style: cosine}
data:
  split: 1
  tokenizer: {tokenizer_type: Llama2Tokenizer, vocab_size: 32000}
