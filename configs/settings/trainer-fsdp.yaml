# FSDP's settings in the Trainer, in axolotl and in Accelerate. Each may start with fsdp_.
title: FSDP's config
read: >-
  activation_checkpointing activation_checkpointing_offload auto_wrap_policy cpu_offload fsdp_activation_checkpointing
  fsdp_activation_checkpointing_offload fsdp_auto_wrap_policy fsdp_cpu_offload fsdp_limit_all_gathers
  fsdp_min_num_params fsdp_offload_params fsdp_reshard_after_forward fsdp_sharding_strategy fsdp_version
  limit_all_gathers min_num_params offload_params reshard_after_forward sharding_strategy version
other_job: >-
  xla xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings.*
more_memory: >-
  ignored_modules fsdp_ignored_modules
differs: >-
  mixed_precision_policy fsdp_mixed_precision_policy
harmless: >-
  backward_prefetch backward_prefetch_policy cpu_offload_pin_memory cpu_ram_efficient_loading final_state_dict_type
  forward_prefetch fsdp_backward_prefetch fsdp_backward_prefetch_policy fsdp_cpu_offload_pin_memory
  fsdp_cpu_ram_efficient_loading fsdp_final_state_dict_type fsdp_forward_prefetch
  fsdp_state_dict_type fsdp_sync_module_states fsdp_transformer_layer_cls_to_wrap
  fsdp_use_orig_params state_dict_type sync_module_states
  transformer_layer_cls_to_wrap use_orig_params
