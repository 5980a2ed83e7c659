# The fields of megatron-bridge 0.8.0's ConfigContainer that Megatron lacks. The sections that hold Megatron's own
# fields are read side by side, so their names have no section here.
title: Megatron-Bridge
includes: [megatron]
other_job:
  ".": dpo dpo.* freeze_language_model restore_modelopt_state
  peft: exclude_modules
differs: >
  freeze_vision_model freeze_vision_projection use_transformer_engine_full_layer_spec
read:
  ".": >
    _target_ activation_offload_layers comm_overlap cp cuda_graphs ddp dist env_vars ep etp fp32 gbs hf_model_id mbs
    mixed_precision model num_gpus_per_node pp rope_scaling seq_len_interpolation_factor
    share_embeddings_and_output_weights tp train vp yarn_mscale yarn_mscale_all_dim yarn_rotary_scaling_factor
  dataset: create_attention_mask seq_length sequence_length
  peft: dim dropout target_modules
harmless:
  ".": >
    _checkpoint_load_required _finalized _pg_collection _train_iters_from_num_epochs autocast_enabled dense_grouped_gemm
    embedding_init_method.* enable_megatron_core_experimental eval_context_parallel_size generation_config.*
    gtp_remat_nccl_ub_collectives hf_model_revision hf_model_text_only hybrid_stack_spec init_method.*
    keep_mtp_spec_in_bf16 mamba_chunk_size mamba_stack_spec mtp_enabled mtp_layer_spec_transform num_epochs
    optimizer_config_override_provider optimizer_config_override_provider.* output_layer_init_method.* parallel_output
    scatter_embedding_sequence_parallel should_pad_vocab tp_comm_overlap_cfg.* transformer_layer_spec
    transformer_layer_spec.* use_arbitrary_attention_mask use_decentralized_pg
  checkpoint: >
    _target_ also_save_hf_checkpoint async_ckpt_cpu_priority async_ckpt_io_priority async_ckpt_use_cpu_shm async_save
    async_strategy async_write_results_mp_mode auto_detect_ckpt_format ckpt_assume_constant_structure
    ckpt_convert_format ckpt_convert_save ckpt_convert_update_legacy_dist_opt_format ckpt_drop_redundant_extra_state
    ckpt_format ckpt_fully_parallel_load_exchange_algo ckpt_fully_parallel_load_per_rank_objects
    ckpt_fully_parallel_load_process_group ckpt_fully_parallel_save_process_group ckpt_load_validate_sharding_integrity
    ckpt_pg_tensors_cache_create ckpt_pg_tensors_cache_path ckpt_step custom_manager_class
    dist_ckpt_optim_fully_reshardable dist_ckpt_save_pre_mcore_014 dist_ckpt_strictness dist_ckpt_workers
    distrib_optim_fully_reshardable_mem_efficient exit_on_missing_checkpoint finetune fully_parallel_load
    fully_parallel_save hf_distributed_save hf_save_every_n_ranks hf_source_path hf_trust_remote_code load
    load_main_params_from_ckpt load_optim load_rng most_recent_k non_persistent_ckpt_type non_persistent_global_ckpt_dir
    non_persistent_local_ckpt_algo non_persistent_local_ckpt_dir non_persistent_save_interval override_ckpt_iteration
    pretrained_checkpoint replication replication_factor replication_jump save save_activations_interval
    save_dgrads_interval save_interval save_optim save_params_interval save_retain_interval save_rng
    save_rng_state_per_dp_rank save_tokenizer_assets save_tokens_per_expert_interval save_wgrads_interval
    stage_precision_aware_optimizer_state_on_cpu storage_writers_per_rank stream_ckpt_dequant strict_fsdp_dtensor_load
    use_checkpoint_args use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
    use_tokenizer_model_from_checkpoint_args verify_integrity
  dataset: >
    _target_ add_extra_token_to_sequence allow_ambiguous_pad_tokens blend blend_per_split context_parallel_size
    data_parallel_size data_path data_sharding dataloader_load dataloader_save dataloader_type
    dataset_kwargs dataset_kwargs.* dataset_root defer_npy_index_mmap do_test do_validation drop_last
    drop_last_partial_validation_sequence dynamic_context_parallel enable_global_batch_packing enable_in_batch_packing
    enable_offline_packing eod_mask_loss fast_cache_load fold_alignment_padding full_validation
    global_batch_packing_pad_to_multiple_of hf_dataset hf_output_root hf_rewrite hf_test_dataset hf_validation_dataset
    hf_validation_proportion in_batch_packing_pad_to_multiple_of inter_document_masking max_train_samples memmap_workers
    mid_level_dataset_surplus mmap_bin_files multiple_validation_sets multiprocessing_context
    num_dataset_builder_threads num_workers object_storage_cache_path offline_packing_specs offline_packing_specs.*
    packed_sequence_specs.* path_to_cache per_dataset_sequences_path per_split_data_source_manifest_path
    persistent_workers pin_memory prefetch_factor preprocessing random_seed reset_attention_mask reset_position_ids seed
    sequence_parallel_size sequences_per_dataset sft_mock_dataset_config_json split tokenizer tokenizer.*
    trust_remote_code varlen_mock_dataset_config_json varlen_sbhd_validation
  ft: >
    _target_ adlr_autoresume adlr_autoresume_interval calc_ft_timeouts enable_ft_package fault_injector
    ft_num_warmup_iters simulate_fault simulated_fault_base_delay simulated_fault_rank simulated_fault_type
  inprocess_restart: >
    _target_ active_world_size barrier_timeout completion_timeout empty_cuda_cache enabled granularity hard_timeout
    heartbeat_interval heartbeat_timeout last_call_wait max_iterations max_rank_faults monitor_process_interval
    monitor_process_logdir monitor_thread_interval progress_watchdog_interval soft_timeout termination_grace_time
  logger: >
    _target_ app_tag_run_name app_tag_run_version comet_api_key comet_experiment_name comet_project comet_tags
    comet_workspace enable_one_logger filter_warnings log_device_memory_used log_energy log_interval
    log_l2_norm_grad_to_tensorboard log_loss_scale_to_tensorboard log_memory_interval log_memory_to_tensorboard
    log_params_norm log_progress log_runtime_to_tensorboard log_throughput log_throughput_to_tensorboard
    log_timers_to_tensorboard log_validation_ppl_to_tensorboard log_world_size_to_tensorboard logging_level memory_keys
    mlflow_description mlflow_experiment mlflow_log_artifacts mlflow_run_name mlflow_tags mlflow_tags.*
    mlflow_tracking_uri modules_to_filter moe_routing_trace_capture_hidden_states moe_routing_trace_capture_logits
    moe_routing_trace_dump_weights moe_routing_trace_max_training_iters moe_routing_trace_path one_logger_async
    one_logger_project one_logger_run_name otel_enabled otel_service_name otel_span_groups runtime_time_unit
    save_config_filepath set_level_for_all_loggers skip_train_metrics_log tensor_metrics tensorboard_dir
    tensorboard_log_interval tensorboard_queue_size throughput_window_size timing_log_level timing_log_option
    wandb_entity wandb_exp_name wandb_project wandb_run_id wandb_save_dir
  nvrx_straggler: >
    _target_ calc_individual_gpu_perf calc_relative_gpu_perf enable_logging enabled gpu_individual_perf_threshold
    gpu_relative_perf_threshold logger_name num_gpu_perf_scores_to_print profiling_interval report_time_interval
    stop_if_detected
  peft: >
    _alias_matches _alias_to_pattern _pattern_to_alias _target_ a2a_experimental alpha canonical_mapping
    dropout_position experts_shared_outer_loras freeze_language_model freeze_vision_model freeze_vision_projection
    lora_A_init_method lora_B_init_method lora_dtype normalize_moe_lora params_to_save sequence_parallel_input_regather
    share_expert_adapters use_transformer_engine_op_fuser
  profiling: >
    _target_ memory_snapshot_path nvtx_ranges profile_ranks profile_step_end profile_step_start
    pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra pytorch_profiler_collect_shapes
    record_memory_history record_shapes run_workload_inspector_server use_nsys_profiler use_pytorch_profiler
  rerun_state_machine: >
    _target_ check_for_nan_in_loss check_for_spiky_loss error_injection_rate error_injection_type rerun_mode
    result_rejected_tracker_filename spiky_loss_factor
  rng: _target_ data_parallel_random_init inference_rng_tracker seed te_rng_tracker
  scheduler: >
    _target_ end_weight_decay lr_decay_iters lr_decay_samples lr_decay_steps lr_decay_style lr_warmup_fraction
    lr_warmup_init lr_warmup_iters lr_warmup_samples lr_warmup_steps lr_wsd_decay_iters lr_wsd_decay_samples
    lr_wsd_decay_style max_steps override_opt_param_scheduler start_weight_decay step_lr_rescale_schedule
    step_lr_rescale_warmup_samples use_checkpoint_opt_param_scheduler wd_incr_steps weight_decay_incr_style
    wsd_decay_steps
  straggler: >
    _target_ disable_straggler_on_startup enable_straggler_on_startup log_straggler straggler_ctrlr_port
    straggler_minmax_count
  tensor_inspect: >
    _feature_dirs_from_default _target_ allow_custom_feature_dirs enabled feature_dirs features features.*
    init_training_step log_dir
  tokenizer: >
    _target_ chat_template chat_template_path force_system_message hf_tokenizer_kwargs hf_tokenizer_kwargs.*
    image_tag_type make_vocab_size_divisible_by merge_file metadata_path null_tokenizer_eod_id null_tokenizer_pad_id
    pad_vocab_size padded_vocab_size rank sft_tokenizer_prompt_format special_tokens tensor_model_parallel_size
    tiktoken_num_special_tokens tiktoken_pattern tokenizer_hf_no_include_special_tokens tokenizer_hf_no_use_fast
    tokenizer_model tokenizer_prompt_format tokenizer_sentencepiece_ignore_extra_whitespaces
    tokenizer_sentencepiece_legacy tokenizer_type trust_remote_code use_gigatoken use_tokenizer_vocab_size
    vocab_extra_ids vocab_file vocab_size
  validation: >
    _target_ eval_empty_cuda_cache eval_global_batch_size eval_interval eval_iters eval_micro_batch_size full_validation
    multiple_validation_sets skip_train start_eval_at_iter validation_set_names
