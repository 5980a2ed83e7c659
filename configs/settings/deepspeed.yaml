# The fields of deepspeed 0.20.3's config classes, the keys that its parser looks up, and those of older releases.
title: DeepSpeed's config
other_job: >
  pipeline.* sequence_parallel_size
less_memory:
  activation_checkpointing: cpu_checkpointing partition_activations
  bf16: bf16_master_weights_and_grads bf16_optimizer_states
  fp16: fp16_master_weights_and_grads
  zero_optimization: zero_quantized_nontrainable_weights
more_memory:
  zero_optimization: >
    memory_efficient_linear=true module_granularity_threshold retain_gpu_grad_partition_until_step
    stage3_module_granularity_threshold zero_hpz_partition_size=1
faster:
  zero_optimization: zero_quantized_gradients zero_quantized_weights
  zero_optimization.offload_optimizer: super_offload
differs:
  ".": >
    communication_data_type compression_training.* curriculum_learning.* data_efficiency.* elasticity.* hybrid_engine.*
    progressive_layer_drop.* quantization.* sparse_attention.* weight_quantization.*
  amp: enabled
  compile: deepcompile
  zero_optimization: reflow.* zenflow.*
read:
  ".": gradient_accumulation_steps train_batch_size train_micro_batch_size_per_gpu
  bf16: enabled immediate_grad_update
  bfloat16: enabled immediate_grad_update
  data_types: grad_accum_dtype
  expert_parallel: autoep_size comm_backend enabled
  fp16: enabled
  optimizer: type
  tensor_parallel: autotp_size vocab_parallel_ce_backend vocab_parallel_lm_head
  torch_autocast: enabled
  zero_optimization: >
    cpu_offload cpu_offload_param cpu_offload_params max_live_parameters max_reuse_distance mics_shard_size
    model_persistence_threshold overlap_comm param_persistence_threshold prefetch_bucket_size reduce_bucket_size stage
    stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold
    stage3_param_persistence_threshold stage3_prefetch_bucket_size sub_group_size
  zero_optimization.offload_optimizer: device ratio
  zero_optimization.offload_param: device
harmless:
  ".": >
    aio.* autotuning.* checkpoint.* comms_logger.* dataloader_drop_last datastates_ckpt.* disable_allgather
    disable_python_gc dump_state gradient_allreduce_op gradient_clipping gradient_predivide_factor log_level
    managed_gradient_accumulation memory_breakdown nebula.* prescale_gradients seq_parallel_communication_data_type
    sparse_gradients steps_per_print timers.* use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
  activation_checkpointing: contiguous_memory_optimization number_checkpoints profile synchronize_checkpoint_boundary
  amp: opt_level
  bf16: >
    auto_cast check_grad_overflow check_overflow hysteresis initial_scale_power loss_scale loss_scale_window
    min_loss_scale
  bfloat16: bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow
  comet: api_key enabled experiment_key experiment_name mode online project samples_log_interval workspace
  compile: >
    autoep_non_moe debug_log double_buffer free_activation free_activation_threshold keep_all_input_tensors
    keep_int_input_tensors offload_activation offload_activation_pin_memory offload_opt_states offload_parameters passes
    symmetric_memory sync_after_allgather sync_after_reduce sync_before_allgather sync_before_reduce
  csv_monitor: enabled job_name output_path
  data_types: buffer_dtype keep_in_fp32_modules param_dtype
  expert_parallel: >
    _load_balance_coeff_explicit async_split_plan combine_impl comm_max_tokens_per_rank comm_num_sm comm_qp_margin
    deferred_dw_flush_period deferred_dw_rows_per_expert disable_triton_grouped_mm expert_activation expert_pattern
    expert_tensor_parallel_size expert_w1 expert_w2 expert_w3 gate_up_impl has_shared_experts load_balance_coeff
    moe_layer_pattern num_expert_groups num_experts_attr num_limited_groups overlap_weight_grad preset_model route_norm
    route_scale routed_scaling_factor router_pattern row_weighting_impl score_apply score_func
    shared_experts_gate_pattern shared_experts_pattern skip_recompute_combine top_k top_k_attr use_grouped_mm
    validate_folding_routing
  flops_profiler: detailed enabled module_depth output_file profile_step recompute_fwd_factor top_modules
  fp16: >
    auto_cast consecutive_hysteresis fp16_opt_level hysteresis initial_scale_power loss_scale loss_scale_window
    min_loss_scale opt_level
  optimizer: legacy_fusion params.*
  scheduler: params.* type
  tensor_parallel: >
    dtype injection_policy_tuple keep_module_on_host kernel_inject partition_config partition_config.* preset_model
    replace_with_kernel_inject tensor_parallel tp.* tp_overlap_comm vocab_parallel_embedding
  tensorboard: enabled job_name output_path
  torch_autocast: dtype lower_precision_safe_modules
  wandb: enabled group project team
  zero_optimization: >
    allgather_bucket_size allgather_partitions allgather_sequential compute_grad_norm contiguous_gradients
    cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks gather_16bit_weights_on_model_save
    ignore_unused_parameters leaf_module leaf_module.* legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
    mics_hierarchical_params_gather
    offload_optimizer offload_param override_module_apply
    parameter_alignment pipeline_loading_checkpoint
    reduce_scatter reflow round_robin_gradients save_muon_momentum_buffer_in_memory
    stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save


    stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params
    use_multi_rank_bucket_allreduce zenflow
  zero_optimization.offload_optimizer: >
    buffer_count cpuadam_cores_perc fast_init nvme_path pin_memory pipeline_read pipeline_write
  zero_optimization.offload_param: buffer_count buffer_size max_in_cpu nvme_path pin_memory
