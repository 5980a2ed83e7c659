# What Primus's experiment file holds beside Megatron's arguments, from its public examples.
title: Primus
includes: [megatron]
other_job: >
  decoder_pipeline_manual_split_list patch_primus_pipeline patch_zero_bubble
differs: >
  enable_primus_turbo fused_padded_mla_attention turbo_sync_free_moe_stage use_turbo_attention use_turbo_deepep
  use_turbo_grouped_mlp use_turbo_parallel_linear
harmless: >
  auto_continue_train disable_compile_dependencies disable_last_saving disable_mlflow disable_primus_topk_router
  disable_profiler_activity_cpu disable_tensorboard disable_wandb env.* exp_name file_sink_level log_avg_reset_interval
  log_avg_skip_iterations moe_use_fused_router_with_aux_score platform.* sink_level stderr_sink_level
  torch_profiler_record_shapes torch_profiler_use_gzip torch_profiler_with_stack trainable
  use_deprecated_20241209_moe_layer user_name work_group workspace
