runner_config: {batch_size: 2}
context: {max_device_memory: "50GB"}
parallel_config: {data_parallel: &dp 2, model_parallel: 2, pipeline_stage: 2, micro_batch_num: 8}
parallel:
  enable_parallel_optimizer: True
  dataset_strategy: [[*dp, 1]]
  pipeline_config: {pipeline_interleave: True}
recompute_config: {recompute: [3, 1]}
model:
  model_config:
    type: LlamaConfig
    num_layers: 10
    hidden_size: 4096
    num_heads: 32
    seq_length: 2048
    use_flash_attention: True
    compute_dtype: bfloat16
    pp_interleave_num: 2
    offset: [[-1, 1], [2, 0]]
