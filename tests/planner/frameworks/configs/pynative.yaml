training: {local_batch_size: 1, global_batch_size: 16}
parallelism:
  tensor_parallel: 2
  pipeline_parallel: 2
  pipeline_parallel_interleave_num: 2
  pipeline_parallel_layers_per_stage: ["0-1,5-8", "2-4,9"]
recompute: {mode: full, full_recompute_layer: ["0-2", 9]}
model: {model_type: qwen3, num_hidden_layers: 10, hidden_size: 1024, seq_length: 2048}
