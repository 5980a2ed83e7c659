# The keys of SimuMax's three kinds of file. Its tables of efficiencies are free-form.
title: SimuMax
more_memory: >
  use_math_sdp
differs: >
  use_fused_norm=True
read:
  ".": >
    attention_type attn_recompute cp_comm_type cp_size cross_entropy_loss_fusion dense_layers dtype enable_dropout
    enable_recompute enable_sequence_parallel expert_num fp8 grad_reduce_in_bf16 head_num head_size hidden_size
    interleaving_size intermediate_size kv_head_num kv_lora_rank layer_num micro_batch_num micro_batch_size
    mla_rms_recompute mlp_recompute mlp_rms_recompute model_name moe_ffn_hidden_size moe_shared_expert_intermediate_size
    num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage num_per_node pp_comm_async pp_size q_lora_rank
    qk_head_dim qk_pos_emb_head_dim recompute_granularity recompute_layer_num seq_len sys_name topk tp_size
    use_flash_sdp use_fp32_accum_grad use_fused_swiglu use_swiglu v_head_dim vocab_size world_size zero_state
  accelerator: mem_gbs
harmless:
  ".": >
    cp_net dp_net edp_net ep_net ep_size etp_net etp_size mem_factor model_type moe_dispatcher_policy networks.* pp_net
    tp_net use_fused_grad_accumulation
  accelerator: backend bandwidth.* mode op.*
