# The keys of MindSpeed-LLM's FSDP2 examples.
title: MindSpeed-LLM's FSDP2 config
other_job:
  training: stage=pt
less_memory:
  optimization: chunk_loss_size
differs:
  parallel: ep_fsdp_size=1
read:
  data: cutoff_len
  model: init_model_with_meta_device model_name_or_path
  parallel: >
    cp_size cp_type ep_dispatcher ep_modules ep_size fsdp_modules fsdp_size recompute recompute_modules reduce_dtype
    tp_size
  training: gradient_accumulation_steps optimizer per_device_train_batch_size
harmless:
  data: data_manager_type dataset dataset.* dataset_dir max_samples overwrite_cache preprocessing_num_workers template
  model: model_id tokenizer_name_or_path train_from_scratch trust_remote_code
  parallel: ep_fsdp_modules param_dtype
  training: >
    adam_beta1 adam_beta2 adam_epsilon dataloader_drop_last dataloader_num_workers disable_shuffling logging_steps lr
    lr_scheduler_type max_grad_norm max_steps min_lr num_train_epochs output_dir resume_from_checkpoint save_steps
    save_total_limit seed warmup_ratio weight_decay
