# The keys of MindSpeed-MM's public examples.
title: MindSpeed-MM's model.json
other_job:
  text_decoder: schedules_method
less_memory:
  text_decoder: mla_zero_memory recompute_mla_up_proj
read:
  image_encoder.vision_encoder: >
    add_bias_linear add_qkv_bias attention_dropout downsample_ratio ffn_hidden_size fp16 freeze fullatt_block_indexes
    gated_linear_unit hidden_dropout hidden_size image_size in_channels kv_channels model_name normalization
    num_attention_heads num_layers patch_size pipeline_num_layers recompute_granularity recompute_method
    recompute_num_layers spatial_merge_size temporal_patch_size window_attn_size
  image_encoder.vision_projector: >
    add_bias_linear downsample_ratio ffn_hidden_size freeze gated_linear_unit hidden_size mlp_ratio normalization
    num_layers projector_type
  text_decoder: >
    add_bias_linear add_qkv_bias attention_dropout disable_bias_linear ffn_hidden_size first_k_dense_replace fp16 freeze
    gated_linear_unit hidden_dropout hidden_size kv_channels kv_lora_rank max_position_embeddings moe_ffn_hidden_size
    moe_intermediate_size moe_layer_freq moe_router_enable_expert_bias moe_router_topk
    moe_shared_expert_intermediate_size n_group n_shared_experts normalization num_attention_heads num_layers
    num_moe_experts num_query_groups pipeline_num_layers position_embedding_type q_lora_rank qk_layernorm
    recompute_granularity recompute_method recompute_num_layers topk_group untie_embeddings_and_output_weights
    vocab_size
harmless:
  ".": img_context_token_id model_id patch.* text_encoder video_encoder vision_start_token_id
  image_encoder: global_view_pos tile_tag
  image_encoder.vision_encoder: >
    activation_func attention_mask_type bf16 bias_activation_fusion intermediate_size layernorm_epsilon llm_hidden_size
    model_id params_dtype post_layer_norm select_layer tokens_per_second use_fused_rotary_pos_emb
  image_encoder.vision_projector: >
    activation_func bf16 bias_activation_fusion depth input_dim input_size layernorm_epsilon model_id n_embed
    params_dtype
  patch: bridge_patch
  text_decoder: >
    activation_func apply_rope_fusion attention_softmax_in_fp32 bf16 bias_activation_fusion bias_dropout_fusion
    fp16_lm_cross_entropy group_query_attention init_method_std initializer_factor layernorm_epsilon mla_fa_without_pad
    mla_mm_split mla_up_proj_tp_overlap model_id moe_router_load_balancing_type moe_router_pre_softmax
    moe_router_score_function mrope_section norm_topk_prob padded_base_length parallel_output params_dtype
    persist_layer_norm rope_scaling rope_scaling.* rope_theta rotary_base rotary_percent routed_scaling_factor
    router_gating_in_fp32 seq_length shape_order use_fused_rotary_pos_emb
