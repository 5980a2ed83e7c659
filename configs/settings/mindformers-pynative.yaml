# The fields of mindformers 2.1.0's TrainConfig, and the keys of its shipped configs. The model's own have no section
# here.
title: MindFormers' PyNative mode
includes: [mindformers-model]
less_memory:
  parallelism: cpu_offload
  recompute: select_module select_module.*
  recompute_comm: enable
  swap: enable
faster:
  parallelism: enable_mc2 pipeline_parallel_overlap_b_f
differs:
  parallelism: dense_fsdp_shard_size pipeline_parallel_enable_dxdw_split reshard_after_forward_policy=default
  recompute: exclude_op
  training: rampup_batch_size
read:
  lora_config: lora_rank
  parallelism: >
    context_parallel context_parallel_method data_parallel_shard data_parallel_shard_strategy expert_parallel
    pipeline_parallel pipeline_parallel_interleave_num pipeline_parallel_layers_per_stage pipeline_parallel_schedule
    sequence_parallel tensor_parallel
  recompute: full_recompute_layer mode
  training: global_batch_size local_batch_size
harmless:
  ".": callbacks run_mode
  checkpoint: >
    async_save base_load_path enable_save load_balanced load_path load_worker_number no_load_optim no_save_optim prefix
    remove_redundancy reshard_worker_num save_global_layout_cache save_interleaved_steps save_max save_path
    save_trainable_only
  context: device_target max_device_memory mode
  inference: batch_size input_data max_new_tokens output
  lora_config: exclude_layers lora_a_std lora_alpha lora_b_std lora_dropout target_modules
  lr_scheduler: learning_rate lr_end total_steps type warmup_lr_init warmup_ratio warmup_steps
  monitor.health_checkpoint: embedding_local_norm_threshold global_norm_skip_threshold global_norm_skip_time
  monitor.moe_monitor: save_tokens_per_expert_interval target_layers
  monitor.tensorboard: log_interval output_dir queue_size
  monitor.train_state: device_loss device_norm local_loss local_norm
  optimizer: >
    adamw_betas adamw_eps betas comm_strategy eps matched_adamw_rms momentum nesterov ns_coefficients qk_clip_enabled
    qk_clip_threshold type use_fused_adamw weight_decay weight_decay_exclude weight_decay_include
  parallelism: >
    context_parallel_async context_parallel_mask_type disable_gradient_division enable_loss_parallel
    expert_parallel_async_d2h expert_parallel_use_safe_tokens moe_token_dispatcher_type npu_nums_per_device
    pipeline_parallel_microbatch_size pipeline_parallel_overlap_p2p pipeline_parallel_p2p_transport ulysses_degree_in_cp
  profiler: >
    enable_profiling end_step mstx output_path profile_cpu profile_memory profiler_level profiler_rank start_step
    with_stack
  recompute_comm: select_module select_module.*
  swap: default_prefetch layer_swap op_swap
  train_dataset: balance_enabled drop_remainder num_parallel_workers numa_enable prefetch_size use_distribute_dataset
  train_dataset.dataloader: column_names datasets_type python_multiprocessing shuffle sizes type
  train_dataset.dataloader.config: >
    create_attention_mask create_compressed_eod_mask data_path eod eod_mask_loss eod_pad_length pad reset_attention_mask
    reset_position_ids seed seq_length split
  training: deterministic max_consecutive_skipped_steps max_norm seed steps use_skip_step_on_nan
