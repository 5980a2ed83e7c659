# The arguments of TRL 1.20 and 0.24 for SFT, DPO, KTO and reward models, and those that scripts commonly add.
title: the Trainer or TRL
includes: [trainer]
read: >-
  activation_offloading attn_implementation bits block_size bnb_4bit_use_double_quant cutoff_len double_quant dtype
  experts_implementation load_in_4bit load_in_8bit lora_dropout lora_enable lora_r lora_rank lora_target_modules
  max_length max_seq_len max_seq_length model_id model_max_length model_name model_name_or_path model_path packing
  pad_to_max_length padding_free precompute_ref_log_probs q_lora target_modules use_4bit_quantization
  use_bnb_nested_quant use_lora use_nested_quant use_peft use_peft_lora
less_memory: >-
  use_liger_loss use_logits_to_keep reference_free
more_memory: >-
  lora_modules_to_save lora_target_parameters use_dora force_use_ref_model generate_during_eval
faster: >-
  model_init_kwargs.use_kernels
harmless: >-
  alpha assistant_only_loss base_model_attribute_name beta bnb_4bit_quant_storage bnb_4bit_quant_type cache_dir
  center_rewards_coefficient chat_template chat_template_path completion_only_loss config_name cpo_alpha data_dir
  data_path dataset_config dataset_config_name dataset_kwargs.* dataset_mixer.* dataset_mixture.* dataset_name
  dataset_num_proc dataset_path dataset_splits dataset_streaming dataset_test_split dataset_text_field
  dataset_train_split datasets.* desirable_weight disable_dropout discopop_tau env.* eos_token eval_data_path
  eval_packing f_alpha_divergence_coef f_divergence_type gradient_checkpointing_use_reentrant ignore_bias_buffers
  is_encoder_decoder keep_linebreaks label_pad_token_id label_smoothing lazy_preprocess ld_alpha lora_alpha
  lora_task_type loss_type loss_weights low_cpu_mem_usage max_completion_length max_eval_samples max_prompt_length
  max_train_samples model_adapter_name model_init_kwargs.* model_revision overwrite_cache packing_strategy
  pad_to_multiple_of pad_token padding_value precompute_ref_batch_size preprocessing_num_workers ref_adapter_name
  ref_model_init_kwargs.* ref_model_mixup_alpha ref_model_sync_steps router_aux_loss_coef rpo_alpha shuffle_dataset
  simpo_gamma streaming sync_ref_model test_split_size token tokenizer_name tokenizer_name_or_path tools.* torch_dtype
  train_file truncation_mode trust_remote_code undesirable_weight use_fast_tokenizer
  use_flash_attention_2 use_flash_attn use_rslora use_weighting validation_file validation_split_percentage
