# Accelerate 1.16's config, with the keys of its sections under the names of their options.
title: Accelerate's config
includes: [trainer-fsdp]
read: >-
  deepspeed_config_file distributed_type dynamo_backend mixed_precision num_machines num_processes
  offload_optimizer_device offload_param_device parallelism_config_cp_size parallelism_config_dp_replicate_size
  parallelism_config_dp_shard_size parallelism_config_sp_size parallelism_config_tp_size zero3_init_flag zero_stage
other_job: >-
  use_cpu megatron_lm_config.*
slower: >-
  offload_optimizer_nvme_path offload_param_nvme_path
harmless: >-
  command_file commands compute_environment debug deepspeed_exclusion_filter deepspeed_hostfile
  deepspeed_inclusion_filter deepspeed_moe_layer_cls_names deepspeed_multinode_launcher downcast_bf16 dynamo_mode
  dynamo_use_dynamic dynamo_use_fullgraph dynamo_use_regional_compilation enable_cpu_affinity fp8_config.* gpu_ids
  gradient_accumulation_steps gradient_clipping machine_rank main_process_ip main_process_port main_training_function
  mpirun_config.* parallelism_config_cp_backend parallelism_config_cp_comm_strategy
  parallelism_config_sp_attn_implementation parallelism_config_sp_backend parallelism_config_sp_seq_length
  parallelism_config_sp_seq_length_is_variable rdzv_backend rdzv_conf same_network tpu_env tpu_name tpu_use_cluster
  tpu_use_sudo tpu_vm tpu_zone zero3_save_16bit_model
