# The keys that NeMo 1.23's GPT models ask for and its launcher's configs hold, beside Megatron's. Those of `model` have
# no section here.
title: NeMo 1
includes: [megatron]
other_job:
  ".": attention_type=multihead decoder.* encoder.* headscale transformer_block_type=pre_ln
  mcore_customization_config: new_decoder_architecture parallel_attention
  peft.lora_tuning: layer_selection
  trainer: accumulate_grad_batches=1
more_memory: >
  megatron_amp_O2=True
differs: >
  activations_checkpoint_layers_per_pipeline num_micro_batches_with_partial_activation_checkpoints
read:
  ".": >
    activation activations_checkpoint_granularity activations_checkpoint_num_layers bias fp8_params fsdp
    get_attention_mask_from_fusion mcore_gpt override_vocab_size qkv_bias restore_from_path rotary_percentage
    scale_factor scale_positional_embedding seq_len_interpolation_factor share_embeddings_and_output_weights
    transformer_engine ub_tp_comm_overlap use_flash_attention
  data: reset_attention_mask seq_length
  data.train_ds: max_seq_length
  optim: grad_sync_dtype name overlap_grad_sync overlap_param_sync
  peft: peft_scheme
  peft.lora_tuning: adapter_dim adapter_dropout target_modules
  run: name
  trainer: devices num_nodes precision
harmless:
  ".": >
    answer_only_loss apex_transformer_log_level async_grad_allreduce bias_dropout_add_fusion data defaults
    dist_ckpt_load_on_device dist_ckpt_parallel_load dist_ckpt_parallel_save do_layer_norm_weight_decay drop_last
    enable_megatron_timers existing_tasks ffn_dropout fsdp_grad_reduce_dtype fsdp_sharded_checkpoint
    fsdp_sharding_strategy fsdp_use_orig_params gc_interval grad_allreduce_chunk_size_mb grad_div_ar_fusion
    gradient_as_bucket_view hydra.* inference.* language_model_path log_token_counts mcore_customization_config
    megatron_legacy megatron_timer_kwargs megatron_timer_kwargs.* name native_amp_growth_interval native_amp_init_scale
    new_tasks normalize_attention_scores post_process pre_process precision reduce_amax report_validation_metric
    resume_from_checkpoint save_nemo_on_validation_end sep_id sharp sync_batch_comm tensor_model_parallel_world_size
    torch_distributed_checkpoint ub_tp_comm_overlap_cfg ub_tp_comm_overlap_cfg.* use_emha use_loss_mask
    use_scaled_init_method validation_drop_last validation_global_batch_size validation_metric
    validation_micro_batch_size
  data: >
    add_bos add_eos add_fim chat chat_prompt_tokens chat_prompt_tokens.* data_impl data_prefix data_prefix.*
    dataloader_type eod_mask_loss exchange_indices_distributed index_mapping_dir load_cache min_seq_length mock_dataset
    no_seqlen_plus_one_input_tokens num_workers pad_samples_to_global_batch_size reset_position_ids shuffle_documents
    skip_warmup splits_string test_cache_data_path test_ds test_ds.* train_cache_data_path train_ds
    validation_cache_data_path validation_drop_last validation_ds validation_ds.*
  data.train_ds: >
    add_bos add_eos add_sep concat_sampling_probabilities drop_last file_names global_batch_size index_mapping_dir
    label_key memmap_workers micro_batch_size min_seq_length num_workers packed_sequence pin_memory prompt_template
    shuffle truncation_field truncation_method
  exp_manager: >
    checkpoint_callback_params checkpoint_callback_params.* clearml_logger_kwargs create_checkpoint_callback
    create_clearml_logger create_dllogger_logger create_early_stopping_callback create_mlflow_logger
    create_neptune_logger create_preemption_callback create_tensorboard_logger create_wandb_logger
    disable_validation_on_resume dllogger_logger_kwargs early_stopping_callback_params early_stopping_callback_params.*
    ema exp_dir explicit_log_dir files_to_copy log_global_rank_0_only log_local_rank_0_only log_step_timing
    max_time_per_run mlflow_logger_kwargs name neptune_logger_kwargs resume_from_checkpoint resume_if_exists
    resume_ignore_no_checkpoint resume_past_end seconds_to_sleep step_timing_kwargs step_timing_kwargs.*
    summary_writer_kwargs use_datetime_version version wandb_logger_kwargs wandb_logger_kwargs.*
  nsys_profile: enabled end_step gen_shape ranks start_step trace
  optim: >
    align_param_gather betas bucket_cap_mb contiguous_grad_buffer contiguous_param_buffer dtype eps lr
    overlap_param_gather_with_optimizer_step param_sync_dtype weight_decay
  optim.sched: constant_steps max_steps min_lr monitor name reduce_on_plateau warmup_ratio warmup_steps
  peft: adapter_tuning.* ia3_tuning.* p_tuning.* restore_from_path selective_tuning.*
  peft.lora_tuning: alpha column_init_method position_embedding_strategy row_init_method variant weight_tying
  run: dependency nodes ntasks_per_node results_dir time_limit
  tokenizer: delimiter library merge_file model sentencepiece_legacy tokenizer_model type use_fast vocab_file
  trainer: >
    accelerator benchmark check_val_every_n_epoch enable_checkpointing enable_model_summary enable_progress_bar
    gradient_clip_val limit_test_batches limit_val_batches log_every_n_steps logger max_epochs max_steps max_time
    num_sanity_val_steps replace_sampler_ddp strategy use_distributed_sampler val_check_interval
