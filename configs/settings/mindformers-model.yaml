# The fields of the model configs of mindformers 2.1.0, which its two modes share.
title: MindFormers
other_job:
  ".": >
    compress_ratios csa_compress_ratios decoder_sparse_step=1 enable_hyper_connections experimental_attention_variant
    mlp_only_layers model_architecture=decoder_only moe_n_hash_layers num_hash_layers pre_seq_len quantization_bit
    quantization_config.*
  pet_config: freeze_include
less_memory: >
  chunk_loss_num cpu_offloading fp16_lm_cross_entropy
more_memory: >
  fp32_residual_connection
faster: >
  comp_comm_parallel moe_shared_expert_overlap
differs:
  ".": dsa_indexer_topk index_topk moe_expert_capacity_factor
  pet_config: exclude_layers target_modules
read:
  ".": >
    activation_func activation_func_clamp_value add_bias_linear add_qkv_bias apply_residual_connection_post_layernorm
    arch attention_bias attention_dropout attn_proj_has_bias balance_via_topk_bias beta_fast beta_slow
    bias_swiglu_fusion compute_dtype dsa_indexer_head_dim dsa_indexer_n_heads embed_layernorm expert_model_parallel_size
    extend_method ffn_dim_multiplier ffn_hidden_size fine_grain_interleave first_k_dense_replace gated_linear_unit
    head_dim hidden_act hidden_dropout hidden_size index_head_dim init_method_std initializer_range intermediate_size
    kv_channels kv_lora_rank layernorm_epsilon max_position_embeddings micro_batch_num model_type
    moe_apply_probs_on_input moe_aux_loss_coeff moe_config moe_ffn_hidden_size moe_intermediate_size moe_layer_freq
    moe_router_bias_update_rate moe_router_enable_expert_bias moe_router_force_expert_balance moe_router_group_topk
    moe_router_load_balancing_type moe_router_num_groups moe_router_pre_softmax moe_router_score_function
    moe_router_topk moe_router_topk_scaling_factor moe_shared_expert_intermediate_size moe_z_loss_coeff mscale
    mscale_all_dim mtp_depth mtp_loss_factor mtp_loss_scaling_factor mtp_num_layers multi_latent_attention
    multi_query_group_num multiple_of n_group n_kv_heads n_routed_experts n_shared_experts norm_topk_prob normalization
    num_attention_heads num_experts num_experts_per_tok num_heads num_hidden_layers num_key_value_heads num_layers
    num_local_experts num_moe_experts num_nextn_predict_layers num_query_groups offset original_max_position_embeddings
    padded_vocab_size param_init_type params_dtype partial_rotary_factor pipeline_stage position_embedding_type
    pp_interleave_num q_lora_rank qk_head_dim qk_layernorm qk_nope_head_dim qk_pos_emb_head_dim qk_rope_head_dim
    qkv_has_bias rms_norm_eps rmsnorm rope_ratio rope_theta rope_type rotary_base rotary_interleaved rotary_percent
    rotary_scaling_factor rotary_seq_len_interpolation_factor routed_scaling_factor router_aux_loss_coef sandwich_norm
    scaling_factor scoring_func seq_length sequence_parallel shared_expert_num sliding_window softmax_scale theta
    tie_word_embeddings top_k topk_group type untie_embeddings_and_output_weights use_flash_attention use_qk_norm
    use_ring_attention use_rope_scaling use_shared_expert_gating use_sliding_window v_head_dim vocab_size
    window_attn_skip_freq window_size
  pet_config: lora_dropout lora_rank
  rope_scaling: >
    beta_fast beta_slow factor high_freq_factor low_freq_factor mscale mscale_all_dim original_max_position_embeddings
    rope_type type
  scaling_factor: >
    beta_fast beta_slow factor high_freq_factor low_freq_factor mscale mscale_all_dim original_max_position_embeddings
harmless:
  ".": >
    actual_vocab_size add_mlp_fc1_bias_linear add_mlp_fc2_bias_linear apply_dsa_kernel_fusion
    apply_query_key_layer_scaling apply_rope_fusion architectures attention_softmax_in_fp32 attn_allgather
    attn_allreduce attn_reduce_scatter batch_size bias_dropout_fusion block_size bos_token_id calculate_per_token_loss
    callback_moe_droprate checkpoint_name_or_path chunk_prefill coeff comp_comm_parallel_degree compress_rope_theta
    context_parallel_algo context_parallel_size cp_comm_type cpu_offloading_num_layers csa_compress_rotary_base
    csa_dense_mode csa_window_size data_parallel_size default_prefetch disable_lazy_inline dispatch_global_max_bs
    do_sample dsa_index_share_loss dsa_index_share_topk_offload dsa_index_skip_topk_offset dsa_index_topk_freq
    dsa_indexer_loss_coeff dsa_indexer_types dsa_indexer_use_sparse_loss dsa_warmup_layerwise_backward
    embedding_init_type embedding_params_dtype enable_expert_relocation enable_hc_head enable_high_performance
    eos_token_id ep_size expert_dtype expert_relocation_freq expert_relocation_initial_iteration
    expert_tensor_parallel_size ffn_allgather ffn_allreduce ffn_reduce_scatter fused_norm fused_rms_norm gmask_token_id
    gradient_aggregation_group group_wise_a2a hc_eps hc_mult hc_sinkhorn_iters hierarchical_context_parallel_sizes
    ignore_token_id index_n_heads init_method input_layout input_sliced_sig is_dynamic layer_norm_epsilon layer_types
    layernorm_compute_dtype layernorm_compute_type llm_backend logn mask_func_type mask_generate max_decode_length
    max_position_embedding max_window_layers mhc_init_gating_factor mhc_layernorm_epsilon mhc_sinkhorn_iterations
    mla_qkv_concat mlp_concat moe_grouped_gemm moe_permute_fusion moe_router_dtype moe_router_fusion
    moe_token_dispatcher_type moe_token_drop_policy mp_comm_recompute multi_query_attention n_head n_layer
    nope_layer_interval npu_nums_per_device num_blocks num_decoder_layers num_encoder_layers num_residual_streams
    o_groups o_lora_rank op_swap output_layer_init_method output_router_logits pad_token_id parallel_optimizer
    parallel_optimizer_comm_recompute param_init_std_rules pet_config pipeline_model_parallel_size post_layer_norm
    post_mlp_layernorm post_process post_self_attn_layernorm pre_process prefix_projection print_expert_load
    print_separate_loss qkv_concat quant_config quantization_config recompute_slice_activation repetition_penalty
    residual_dtype return_hidden_states rmsnorm_compute_2d rope_scaling rotary_cos_format rotary_dtype router_dense_type
    select_comm_recompute select_comm_recompute_exclude select_recompute_exclude seq_split_num softmax_compute_dtype
    softmax_compute_type sparse_mode swiglu_limit tensor_model_parallel_size top_p topk_method track_max_attention_logit
    training_seqlen ulysses_degree_in_cp use_alibi_mask use_alltoall use_attention_mask use_attn_mask_compression
    use_cache use_contiguous_weight_layout_attention use_eod_attn_mask_compression use_eod_reset use_fused_mhc
    use_fused_mla use_fused_ops_topkrouter use_interleaved_weight_layout_mlp use_pad_tokens use_past use_rearrange_rope
    use_rope_slice use_rotary_position_ids virtual_pipeline_model_parallel_size vocab_emb_dp
  pet_config: lora_a_init lora_alpha lora_b_init pet_type
