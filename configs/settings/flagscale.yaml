# What FlagScale's YAML holds beside Megatron's flags, from its public examples.
title: FlagScale
includes: [megatron]
other_job:
  ".": enable_hetero hetero_pipeline_layer_split hetero_process_meshes peft_type use_dualpipev
  experiment: auto_tuner.*
differs: >
  recompute_granularity_per_stage_micro_batch recompute_method_per_stage_micro_batch
  recompute_num_layers_per_stage_micro_batch
read: >
  checkpoint defaults precision
harmless:
  ".": >
    action apply_sft_dataset_separated_loss_mask_if_existed finetune_dataset_type hydra.* legacy_tokenizer logging
    lr_scheduler no_shared_fs norm_init_weight rampup_save_interval recompute special_tokens_file tokenizer
    tokenizer_path wandb_api_key wandb_log_model wandb_mode
  experiment: ckpt_format cmds.* envs.* exp_dir exp_name load save_steps seed
  experiment.runner: >
    backend enable_monitoring hostfile log_dir master_addr master_port nnodes no_shared_fs node_rank nproc_per_node
    per_node_task rdzv_backend rdzv_endpoint redirects ssh_port tee type
  experiment.task: backend entrypoint type
