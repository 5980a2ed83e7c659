# The fields of JobConfig in torchtitan 0.2.2 and 0.1.0, and the older places of the degrees.
title: torchtitan
other_job:
  experimental: custom_args_module custom_import
  job: custom_config_module
  parallelism: pipeline_parallel_schedule_csv
less_memory:
  optimizer: early_step_in_backward
more_memory:
  parallelism: disable_loss_parallel
  training: disable_loss_parallel
slower:
  debug: deterministic
  float8: emulate
  quantize.linear.float8: emulate
  training: deterministic
differs:
  fault_tolerance: enable
  parallelism: fsdp_reshard_after_forward=default
  training: fsdp_reshard_after_forward=default mixed_precision_reduce=float32
read:
  activation_checkpoint: memory_budget mode selective_ac_option
  compile: components enable
  debug: moe_force_load_balance
  experimental: >
    context_parallel_degree context_parallel_rotate_method enable_async_tensor_parallel pipeline_parallel_degree
    pipeline_parallel_microbatches pipeline_parallel_schedule pipeline_parallel_split_points
  float8: enable_float8_linear enable_fsdp_float8_all_gather recipe_name
  model: converters flavor name
  optimizer: fused implementation
  parallelism: >
    context_parallel_degree context_parallel_rotate_method data_parallel_replicate_degree data_parallel_shard_degree
    enable_async_tensor_parallel expert_parallel_comm_backend expert_parallel_degree expert_tensor_parallel_degree
    module_fqns_per_model_part pipeline_parallel_degree pipeline_parallel_expert_parallel_overlap
    pipeline_parallel_first_stage_less_layers pipeline_parallel_last_stage_less_layers
    pipeline_parallel_layers_per_stage pipeline_parallel_microbatch_size pipeline_parallel_schedule
    pipeline_parallel_split_points tensor_parallel_degree
  quantize.grouped_mm.mx: recipe_name
  quantize.linear.float8: enable_fsdp_float8_all_gather recipe_name
  quantize.linear.mx: recipe_name
  training: >
    batch_size compile data_parallel_degree data_parallel_replicate_degree data_parallel_shard_degree dtype
    enable_cpu_offload global_batch_size local_batch_size max_norm mixed_precision_param seq_len tensor_parallel_degree
harmless:
  activation_checkpoint: >
    debug determinism_check early_stop per_op_sac_force_recompute_mm_shapes_by_fqns preserve_rng_state
    visualize_memory_budget_pareto
  checkpoint: >
    async_mode create_seed_checkpoint enable enable_checkpoint enable_first_step_checkpoint
    enable_ft_dataloader_checkpoints exclude_from_loading export_dtype folder initial_load_in_hf
    initial_load_in_hf_quantized initial_load_model_only initial_load_model_weights_only initial_load_path interval
    interval_type keep_latest_k last_save_in_hf last_save_model_only last_save_model_weights_only load_only load_step
    model_weights_only
  comm: init_timeout_seconds mode save_traces_file_prefix save_traces_folder trace_buf_size train_timeout_seconds
  compile: backend
  debug: deterministic_warn_only seed
  experimental: enable_compiled_autograd
  fault_tolerance: >
    fragment_sync_delay fragment_update_alpha group_size min_replica_size process_group process_group_timeout_ms
    replica_id semi_sync_method should_quantize sync_steps
  float8: filter_fqns force_recompute_fp8_weight_in_bwd precompute_float8_dynamic_scale_for_fsdp
  job: config_file description dump_folder print_args print_config save_config_file use_for_integration_test
  lr_scheduler: decay_ratio decay_type lr_min min_lr_factor total_steps warmup_steps
  memory_estimation: disable_fake_mode enable enabled
  metrics: >
    disable_color_printing enable_color_printing enable_tensorboard enable_wandb log_freq rank_0_only save_for_all_ranks
    save_tb_folder
  model: hf_assets_path norm_type print_after_conversion tokenizer_path
  mx: filter_fqns recipe_name use_fp8_dim1_cast_triton_kernel
  optimizer: beta1 beta2 eps lr name weight_decay
  parallelism: context_parallel_load_balancer enable_compiled_autograd
  profiling: >
    enable_memory_snapshot enable_profiling profile_freq profiler_active profiler_warmup save_memory_snapshot_folder
    save_traces_folder
  quantize.grouped_mm.float8: fqns
  quantize.grouped_mm.mx: fqns
  quantize.linear.float8: filter_fqns precompute_float8_dynamic_scale_for_fsdp
  quantize.linear.mx: filter_fqns mxfp8_dim1_cast_kernel_choice
  training: dataset dataset_path enable_loss_parallel gc_debug gc_freq seed steps warmup_steps
  training.dataloader: num_workers persistent_workers pin_memory prefetch_factor
  validation: dataset dataset_path enable enabled freq local_batch_size seq_len steps
  validation.dataloader: num_workers persistent_workers pin_memory prefetch_factor
