# The keys of mindformers 2.1.0's templates and shipped configs for graph mode. The model's own have no section here.
title: MindFormers
includes: [mindformers-model]
other_job:
  parallel_config: seq_split_num=1
less_memory:
  recompute_config: parallel_optimizer_comm_recompute select_comm_recompute select_comm_recompute.*
faster:
  moe_config: comp_comm_parallel moe_shared_expert_overlap
differs:
  ".": recompute select_recompute
  moe_config: enable_cold_hot_expert
  recompute_config: select_recompute_exclude
read:
  ".": micro_batch_interleave_num pretrained_model_dir run_mode use_parallel
  moe_config: >
    balance_via_topk_bias ep_extend_tp expert_model_parallel expert_num first_k_dense_replace moe_intermediate_size
    n_group norm_topk_prob num_experts_chosen routed_scaling_factor shared_expert_num topk_group use_gmm
    use_shared_expert_gating
  parallel: enable_parallel_optimizer parallel_mode
  parallel.parallel_optimizer_config: gradient_accumulation_shard optimizer_level optimizer_weight_shard_size
  parallel.pipeline_config: pipeline_interleave pipeline_scheduler
  parallel_config: >
    context_parallel context_parallel_algo data_parallel expert_parallel micro_batch_num model_parallel pipeline_stage
    use_seq_parallel
  recompute_config: recompute select_recompute
  runner_config: batch_size gradient_accumulation_steps
  swap_config: swap
harmless:
  ".": >
    adapter_id auto_trans_ckpt auto_tune autotune_per_step balanced_load base_config callbacks data_skip_steps do_eval
    eval_callbacks eval_dataset.* eval_dataset_task.* eval_epoch_interval eval_step_interval exclude_cann_cpu
    filepath_prefix generation_config.* grouped_lr_schedule.* ignore_data_skip infer_precision_sync init_start_profile
    input_data layer_decay layer_scale load_checkpoint load_ckpt_async load_ckpt_format lr_scale lr_scale_factor
    metric.* mstx only_save_strategy output_dir postprocess_use_numpy predict_batch_size processor.* profile
    profile_communication profile_level profile_memory profile_pipeline profile_rank_ids profile_start_step
    profile_stop_step profiler_level remote_save_url remove_redundancy reshard_worker_num resume_training save_file seed
    src_strategy_path_or_dir tensorboard.* train_precision_sync transform_process_num use_legacy use_legacy_format
  arch: type
  context: >
    affinity_cpu_list affinity_cpu_list.* ascend_config.* deterministic device_id device_target enable_graph_kernel
    graph_kernel_flags jit_config.* max_call_depth max_device_memory memory_optimize_level mempool_block_size mode
    runtime_num_threads save_graphs save_graphs_path
  lr_schedule: decay_steps learning_rate lr_end total_steps type warmup_lr_init warmup_ratio warmup_steps
  moe_config: >
    aux_loss_factor aux_loss_factors aux_loss_types callback_moe_droprate capacity_factor cold_token_percent
    comp_comm_parallel_degree cur_layer dispatch_global_max_bs enable_deredundency enable_gmm_safe_tokens enable_sdrop
    expert_group_size group_wise_a2a hot_expert_num max_router_load moe_module_name npu_nums_per_device
    router_dense_type routing_policy save_token_distribution topk_bias_update_rate topk_method update_step
    use_allgather_dispatcher use_fused_ops_permute use_fused_ops_topkrouter use_gating_sigmoid z_loss_factor
  monitor_config: >
    check_for_global_norm device_local_loss_format device_local_norm_format dump_path global_norm_spike_count_threshold
    global_norm_spike_threshold health_checkpoint health_checkpoint.* invert local_loss_format local_norm_format
    max_attention_logit_format monitor_on optimizer_state_format print_struct stable_rank_config stable_rank_config.*
    step_interval target throughput_baseline weight_state_format
  optimizer: beta1 beta2 betas eps learning_rate swap type weight_decay
  parallel: >
    dataset_strategy enable_alltoall full_batch gradients_mean loss_repeated_mean search_mode strategy_ckpt_save_file
  parallel.parallel_optimizer_config: parallel_optimizer_threshold
  parallel.strategy_ckpt_config: only_trainable_params save_file
  parallel_config: gradient_aggregation_group mem_coeff optimizer_shard ulysses_degree_in_cp vocab_emb_dp
  recompute_config: mp_comm_recompute recompute_slice_activation select_comm_recompute_exclude select_recompute.*
  runner_config: epochs num_classes sink_mode sink_size stop_step
  runner_wrapper: max_grad_norm scale_sense scale_sense.* type use_clip_grad
  stable_rank_config: do_aggregation format moe_show_mode power_iteration_num step_interval target
  swap_config: default_prefetch layer_swap layer_swap.* op_swap op_swap.*
  train_dataset: >
    batch_size construct_args_key data_loader drop_remainder eod_reset input_columns num_parallel_workers numa_enable
    output_columns prefetch_size python_multiprocessing repeat seed tokenizer.*
  train_dataset.data_loader: >
    compressed_eod_mask_length create_attention_mask create_compressed_eod_mask data_files dataset_dir datasets_type
    handler handler.* load_func path shuffle sizes split type use_broadcast_data
  train_dataset.data_loader.config: >
    create_attention_mask create_compressed_eod_mask data_path eod eod_mask_loss eod_pad_length
    num_dataset_builder_threads pad reset_attention_mask reset_position_ids seed seq_length split
  train_dataset_task: dataset_config.* type
  trainer: model_name type
