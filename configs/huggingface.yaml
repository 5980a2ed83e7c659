# How each `model_type` of a Hugging Face config is built. tests/heavy compares every entry with transformers 5.27.
#   like      the entry that this one starts from
#   shape     the class's default layers, hidden, FFN, heads, KV heads, head width and vocabulary; 0: it is derived
#   defaults  its defaults for other keys, where they are not false or 0
#   names     what it calls the keys that most classes share
#   ignores   keys that it does not read
#   traits    our model keys: a value, or the config key that holds it after a $; a ? after that if it may be absent
#   numerics  our numerics where the config is silent, if they are not Llama's. With `fixed_activation` the class
#             ignores the config's activation
#   mixers    the rule that places windowed and recurrent layers, where `layer_types` is absent
#   experts   the rule that places MoE layers

# Llama and its dense relatives
mistral: {shape: [32, 4096, 14336, 32, 8, 0, 32000], defaults: {sliding_window: 4096}, mixers: windows}
ministral: {like: mistral}
ministral3:
  shape: [34, 4096, 14336, 32, 8, 128, 131072]
  mixers: windows
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 1000000, rotary_scaling: {kind: yarn, factor: 16,
             original_positions: 16384, mscale_all_dim: 1}, unexpressed: [queries scaled by their position]}
llama:
  shape: [32, 4096, 11008, 32, 0, 0, 32000]
  traits: {<<: &biased {qkv_bias: $attention_bias, attention_out_bias: $attention_bias}, mlp_bias: $mlp_bias}
granite:
  like: llama
  numerics: {attention_scale: 1}
smollm3:
  like: llama
  shape: [36, 2048, 11008, 16, 4, 0, 128256]
  defaults: {tie_word_embeddings: true, use_sliding_window: false, no_rope_layer_interval: 4}
  mixers: windows_without_rope
  numerics: {rotary_base: 2000000}
arcee:
  like: llama
  shape: [32, 2560, 18432, 32, 0, 0, 32000]
  traits: {gated_mlp: false}
  numerics: {norm_epsilon: 1.0e-5, activation: squared_relu}
nemotron:
  like: arcee
  shape: [32, 6144, 24576, 48, 0, 0, 256000]
  traits: {norm: layernorm}
  numerics: {rotary_share: 0.5, zero_centered_norm: true, init_std: 0.0134}
apertus:
  shape: [32, 4096, 14336, 32, 0, 0, 131072]
  traits: {<<: *biased, gated_mlp: false, qk_norm: head}
  numerics: {norm_epsilon: 1.0e-5, activation: xielu, rotary_base: 12000000, rotary_scaling: {kind: llama3, factor: 8,
             original_positions: 8192}}
seed_oss:
  like: llama
  shape: [64, 4096, 27648, 80, 8, 128, 155136]
  defaults: {attention_bias: true, attention_dropout: 0.1, residual_dropout: 0.1}
  traits: {attention_out_bias: $attention_out_bias}
ernie4_5:
  shape: [18, 1024, 3072, 16, 2, 128, 103424]
  defaults: {tie_word_embeddings: true}
  traits: &use_bias {qkv_bias: $use_bias, attention_out_bias: $use_bias, mlp_bias: $use_bias}
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 500000, rotary_interleaved: true}
hunyuan_v1_dense:
  shape: [32, 4096, 11008, 32, 0, 0, 290943]
  traits: {<<: *biased, qk_norm: head}
  numerics: {norm_epsilon: 1.0e-5, unexpressed: [QK norm after the rotary]}
exaone4:
  shape: [32, 4096, 16384, 32, 32, 0, 102400]
  defaults: {sliding_window: 4096, sliding_window_pattern: 4}
  traits: {qk_norm: head}
  mixers: periodic_windows
  numerics: {norm_epsilon: 1.0e-5, unexpressed: ["norms after attention and the MLP, not before"]}
internlm2:  # not in transformers; from its makers' code
  shape: [32, 4096, 11008, 32, 0, 0, 103168]
  defaults: {bias: true}
  traits: {qkv_bias: $bias, attention_out_bias: $bias}
phi3:
  shape: [32, 3072, 8192, 32, 0, 0, 32064]
  mixers: windows
  numerics: {norm_epsilon: 1.0e-5}
glm:
  shape: [40, 4096, 13696, 32, 2, 128, 151552]
  defaults: {attention_bias: true}
  traits: {qkv_bias: $attention_bias}
  numerics: {norm_epsilon: 1.5625e-7, rotary_share: 0.5, rotary_interleaved: true}
glm4: {like: glm, traits: {post_norms: true}}
olmo:
  shape: [32, 4096, 11008, 32, 0, 0, 50304]
  traits: {<<: *biased, norm: layernorm, norm_weights: none}
  numerics: {norm_epsilon: 1.0e-5}
olmo2:
  shape: [32, 4096, 11008, 32, 0, 0, 50304]
  traits: {<<: *biased, qk_norm: full}
  numerics: {norm_epsilon: 1.0e-5, unexpressed: ["norms after attention and the MLP, not before"]}
olmo3:
  like: olmo2
  defaults: {sliding_window: 4096, sliding_window_pattern: 4}
  mixers: periodic_windows
  numerics: {rotary_base: 500000, window_rotary_base: 500000}
gemma:
  shape: [28, 3072, 24576, 16, 16, 256, 256000]
  defaults: {tie_word_embeddings: true}
  traits: *biased
  numerics: {activation: gelu_tanh, fixed_activation: true, zero_centered_norm: true, embedding_scale: sqrt_hidden}
gemma2:
  like: gemma
  shape: [26, 2304, 9216, 8, 4, 256, 256000]
  defaults: {sliding_window: 4096, sliding_window_pattern: 2, query_pre_attn_scalar: 256}
  traits: {post_norms: true}
  mixers: periodic_windows
  numerics: {fixed_activation: false, attention_softcap: 50, logit_softcap: 30}
gemma3_text:
  like: gemma2
  shape: [26, 2304, 9216, 8, 4, 256, 262208]
  defaults: {sliding_window_pattern: 6}
  traits: {qk_norm: head}
  numerics: {attention_softcap: null, logit_softcap: null, rotary_base: 1000000, window_rotary_base: 10000}
gemma4_text:
  shape: [30, 2304, 9216, 8, 4, 256, 262144]
  defaults: {tie_word_embeddings: true, sliding_window: 512, sliding_window_pattern: 6, global_head_dim: 512,
             hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144}
  names: {num_experts_per_tok: top_k_experts}
  traits: {<<: *biased, qk_norm: head, post_norms: true, moe.shared_ffn_hidden: $intermediate_size, moe.branch_norms: true}
  mixers: periodic_windows
  experts: switched
  numerics: {activation: gelu_tanh, embedding_scale: sqrt_hidden, attention_scale: 1, rotary_base: 1000000,
             window_rotary_base: 10000, rotary_share: 0.25, unexpressed: [proportional rotary, a norm on the values]}
cohere2:
  shape: [40, 8192, 22528, 64, 0, 0, 256000]
  defaults: {tie_word_embeddings: true, sliding_window: 4096, sliding_window_pattern: 4}
  traits: &cohere {<<: *biased, norm: layernorm, norm_weights: scale, parallel_block: true}
  mixers: periodic_windows
  numerics: {norm_epsilon: 1.0e-5, rotary_interleaved: true, unexpressed: [scaled logits,
             no rotary in the layers without a window]}
cohere:
  shape: [40, 8192, 22528, 64, 0, 0, 256000]
  defaults: {tie_word_embeddings: true}
  traits: {<<: *cohere, qk_norm: [$use_qk_norm, full]}
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 500000, rotary_interleaved: true, unexpressed: [scaled logits]}
stablelm:
  shape: [32, 2560, 6912, 32, 32, 0, 50304]
  ignores: [head_dim]
  traits: {norm: layernorm, qkv_bias: $use_qkv_bias, qk_norm: [$qk_layernorm, full], parallel_block: $use_parallel_residual}
  numerics: {norm_epsilon: 1.0e-5, rotary_share: 0.25}

# Qwen
qwen2:
  shape: [32, 4096, 22016, 32, 32, 0, 151936]
  defaults: &qwen_windows {use_sliding_window: false, sliding_window: 4096, max_window_layers: 28}
  traits: {qkv_bias: true}
  mixers: late_windows
qwen2_vl_text:
  like: qwen2
  shape: [80, 8192, 29568, 64, 8, 0, 152064]
  defaults: {max_window_layers: 80}
  ignores: [head_dim]
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 1000000}
qwen2_5_vl_text: {like: qwen2_vl_text}
qwen3: {like: qwen2, shape: [32, 4096, 22016, 32, 32, 128, 151936], traits: &qwen3 {<<: *biased, qk_norm: head}}
qwen3_vl_text:
  shape: [32, 4096, 22016, 32, 32, 128, 151936]
  traits: *qwen3
  numerics: {rotary_base: 500000}
qwen2_moe:
  shape: [24, 2048, 5632, 16, 16, 0, 151936]
  defaults: {<<: *qwen_windows, qkv_bias: true, num_experts: 60, num_experts_per_tok: 4, moe_intermediate_size: 1408,
             shared_expert_intermediate_size: 5632}
  traits: {<<: &gated_shared {moe.shared_ffn_hidden: $shared_expert_intermediate_size, moe.shared_gate: true},
           qkv_bias: $qkv_bias}
  mixers: early_alternate_windows
  experts: sparse_step
  numerics: {router_normalized: false, router_loss_weight: 0.001}
qwen3_moe:
  shape: [24, 2048, 6144, 32, 4, 0, 151936]
  defaults: {<<: *qwen_windows, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
  names: {num_experts: num_local_experts}
  traits: *qwen3
  mixers: windows
  experts: sparse_step
  numerics: {router_normalized: false, router_loss_weight: 0.001}
qwen3_vl_moe_text:
  like: qwen3_moe
  shape: [24, 2048, 5632, 16, 16, 0, 151936]
  defaults: {num_experts: 60, num_experts_per_tok: 4, moe_intermediate_size: 1408}
  mixers: full
  numerics: {rotary_base: 500000, router_normalized: true}
qwen3_5_text:
  shape: [32, 4096, 12288, 16, 4, 256, 248320]
  defaults: {full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128,
             linear_value_head_dim: 128, linear_conv_kernel_dim: 4}
  traits: {<<: *qwen3, attention_gate: true, linear_attention.key_heads: $linear_num_key_heads,
           linear_attention.value_heads: $linear_num_value_heads, linear_attention.key_head_dim: $linear_key_head_dim,
           linear_attention.value_head_dim: $linear_value_head_dim, linear_attention.conv_kernel: $linear_conv_kernel_dim}
  mixers: periodic_linear
  numerics: {rotary_share: 0.25, zero_centered_norm: true}
qwen3_5_moe_text:
  like: qwen3_5_text
  shape: [40, 2048, 0, 16, 2, 256, 248320]
  defaults: {num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
  traits: *gated_shared
  experts: all
  numerics: {router_loss_weight: 0.001}
qwen3_next:
  like: qwen3_5_moe_text
  shape: [48, 2048, 5632, 16, 2, 256, 151936]
  defaults: {num_experts: 512, num_experts_per_tok: 10}
  experts: sparse_step

# Experts as wide as `intermediate_size`
mixtral:
  shape: [32, 4096, 14336, 32, 8, 0, 32000]
  defaults: {num_experts: 8, num_experts_per_tok: 2}
  names: {num_experts: num_local_experts}
  traits: {moe.expert_ffn_hidden: $intermediate_size}
  mixers: windows
  experts: all
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 1000000, router_loss_weight: 0.001}
phimoe:
  like: mixtral
  shape: [32, 4096, 6400, 32, 8, 0, 32064]
  defaults: {num_experts: 16}
  traits: {<<: *biased, norm: layernorm, head_bias: $lm_head_bias}
  numerics: {unexpressed: [SparseMixer routing]}
granitemoe:
  like: mixtral
  shape: [32, 4096, 11008, 32, 0, 0, 32000]
  traits: *biased
  mixers: full
  numerics: {norm_epsilon: 1.0e-6, rotary_base: 10000, attention_scale: 1}
granitemoeshared: {like: granitemoe, traits: {moe.shared_ffn_hidden: $shared_intermediate_size}}
olmoe:
  like: granitemoe
  shape: [16, 2048, 2048, 16, 0, 0, 50304]
  defaults: {num_experts: 64, num_experts_per_tok: 8}
  traits: {qk_norm: full}
  numerics: {norm_epsilon: 1.0e-5, attention_scale: null, router_normalized: false, router_loss_weight: 0.01}
flex_olmo:
  like: olmoe
  shape: [32, 4096, 11008, 32, 0, 0, 100352]
  defaults: {num_experts: 7, num_experts_per_tok: 5}
  numerics: {norm_epsilon: 1.0e-6, rotary_base: 500000, unexpressed: ["norms after attention and the MLP, not before"]}
minimax_m2:
  like: mixtral
  shape: [62, 3072, 1536, 48, 8, 128, 200064]
  defaults: {num_experts: 256, num_experts_per_tok: 8}
  traits: {qk_norm: full, moe.balancing: bias}
  mixers: full
  numerics: {norm_epsilon: 1.0e-6, rotary_base: 5000000, router_score: sigmoid}
gpt_oss:
  like: granitemoe
  shape: [36, 2880, 2880, 64, 8, 64, 201088]
  defaults: {num_experts: 128, num_experts_per_tok: 4, attention_bias: true, sliding_window: 128, sliding_window_pattern: 2}
  traits: {attention_sinks: true, moe.bias: true}
  mixers: periodic_windows
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 150000, attention_scale: null, activation: quick_gelu,
             fixed_activation: true, activation_limit: 7, gate_offset: 1, rotary_scaling: {kind: yarn, factor: 32,
             original_positions: 4096, truncate: false}}
llama4_text:
  like: granitemoe
  shape: [48, 5120, 8192, 40, 8, 128, 202048]
  defaults: {num_experts: 16, num_experts_per_tok: 1, intermediate_size_mlp: 16384, sliding_window: 8192,
             no_rope_layer_interval: 4}
  names: {sliding_window: attention_chunk_size}
  traits: {ffn_hidden: $intermediate_size_mlp, moe.shared_ffn_hidden: $intermediate_size}
  mixers: windows_with_rope
  experts: interleaved
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 500000, attention_scale: null, rotary_interleaved: true,
             router_score: sigmoid, router_normalized: false, unexpressed: [chunked attention,
             "routing weights on the experts' inputs"]}

# DeepSeek and its relatives
glm4_moe:
  shape: [46, 4096, 10944, 96, 8, 0, 151552]
  defaults: {num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 1408, n_shared_experts: 1,
             first_k_dense_replace: 1}
  names: {num_experts: n_routed_experts}
  traits: {qkv_bias: $attention_bias, qk_norm: [$use_qk_norm, head], mtp_layers: $num_nextn_predict_layers,
           moe.balancing: bias}
  experts: after_dense
  numerics: {norm_epsilon: 1.0e-5, rotary_share: 0.5, router_score: sigmoid}
solar_open:
  like: glm4_moe
  shape: [48, 4096, 0, 64, 8, 128, 196608]
  defaults: {moe_intermediate_size: 1280, first_k_dense_replace: 0}
  ignores: [first_k_dense_replace, use_qk_norm]
  numerics: {rotary_base: 1000000, rotary_share: 1}
dots1:
  like: glm4_moe
  shape: [62, 4608, 10944, 32, 32, 0, 152064]
  defaults: {num_experts: 0, num_experts_per_tok: 0, n_shared_experts: 0, first_k_dense_replace: 0, sliding_window: 4096,
             max_window_layers: 62}
  traits: *qwen3
  mixers: late_windows
  numerics: {norm_epsilon: 1.0e-6, rotary_share: 1, router_normalized: false}
ernie4_5_moe:
  shape: [28, 2560, 12288, 20, 4, 0, 103424]
  defaults: {tie_word_embeddings: true, num_experts: 64, num_experts_per_tok: 6, moe_intermediate_size: 1536,
             n_shared_experts: 2, moe_layer_start_index: 1}
  names: {num_experts: moe_num_experts, num_experts_per_tok: moe_k, n_shared_experts: moe_num_shared_experts}
  traits: {<<: *use_bias, head_bias: $use_bias, mtp_layers: $num_nextn_predict_layers, moe.balancing: bias}
  experts: between_indexes
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 500000, rotary_interleaved: true, router_loss_weight: 0.001}
deepseek_v3:
  shape: [61, 7168, 18432, 128, 0, 0, 129280]
  defaults: {num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048, n_shared_experts: 1,
             first_k_dense_replace: 3, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
             qk_rope_head_dim: 64, v_head_dim: 128, n_group: 8, topk_group: 4}
  names: {num_experts: n_routed_experts}
  ignores: [head_dim, num_key_value_heads]
  traits: {<<: *biased, mtp_layers: $num_nextn_predict_layers, mla.q_lora_rank: $q_lora_rank,
           mla.kv_lora_rank: $kv_lora_rank, mla.qk_nope_head_dim: $qk_nope_head_dim,
           mla.qk_rope_head_dim: $qk_rope_head_dim, mla.v_head_dim: $v_head_dim, moe.balancing: bias}
  experts: after_dense
  numerics: {router_score: sigmoid, router_scale: 2.5}
kimi_k2: {like: deepseek_v3}
deepseek_v2:
  like: deepseek_v3
  shape: [32, 4096, 11008, 32, 0, 0, 102400]
  defaults: {num_experts: 64, num_experts_per_tok: 0, moe_intermediate_size: 1407, n_shared_experts: 2,
             first_k_dense_replace: 0, topk_method: greedy}
  traits: {mlp_bias: $mlp_bias, moe.balancing: aux_loss}
  numerics: {router_score: softmax, router_normalized: false, router_scale: 1}
deepseek_v32:
  like: deepseek_v3
  defaults: {index_n_heads: 64, index_head_dim: 128}
  traits: {mla.index_heads: $index_n_heads, mla.index_head_dim: $index_head_dim}
glm_moe_dsa:
  like: deepseek_v32
  shape: [78, 6144, 12288, 64, 0, 0, 154880]
  defaults: {q_lora_rank: 2048, qk_nope_head_dim: 192, v_head_dim: 256, index_n_heads: 32, n_group: 1}
  numerics: {norm_epsilon: 1.0e-5}
mistral4:
  like: deepseek_v3
  shape: [36, 4096, 12288, 32, 0, 0, 131072]
  defaults: {num_experts: 128, num_experts_per_tok: 4, first_k_dense_replace: 0, q_lora_rank: 1024, kv_lora_rank: 256,
             qk_nope_head_dim: 64, n_group: 1}
  traits: {moe.balancing: aux_loss}
  numerics: {router_score: softmax, router_scale: 1, unexpressed: [queries scaled by their position],
             rotary_scaling: {kind: yarn, factor: 128, original_positions: 8192, mscale_all_dim: 1}}
glm4_moe_lite:
  like: deepseek_v3
  shape: [47, 2048, 10240, 20, 0, 0, 154880]
  defaults: {num_experts: 64, num_experts_per_tok: 4, moe_intermediate_size: 1536, first_k_dense_replace: 1,
             q_lora_rank: 768, qk_nope_head_dim: 192, v_head_dim: 256, n_group: 1}
  ignores: [head_dim, num_key_value_heads, first_k_dense_replace]
  numerics: {norm_epsilon: 1.0e-5, router_scale: 1.8}

deepseek_v4:
  shape: [43, 4096, 0, 64, 1, 512, 129280]
  defaults: {num_experts: 256, num_experts_per_tok: 6, moe_intermediate_size: 2048, sliding_window: 128, hc_mult: 4,
             q_lora_rank: 1024, o_groups: 8, o_lora_rank: 1024, index_n_heads: 64, index_head_dim: 128, index_topk: 512,
             qk_rope_head_dim: 64}
  names: {num_experts: n_routed_experts, rotary_dim: qk_rope_head_dim}
  ignores: [n_shared_experts]
  traits: {attention_sinks: true, residual_streams: $hc_mult, mtp_layers: $num_nextn_predict_layers,
           moe.shared_ffn_hidden: $moe_intermediate_size, moe.balancing: bias}
  experts: all
  numerics: {rotary_share: 0.125, activation_limit: 10, router_scale: 1.5, router_loss_weight: 0.001,
             router_score: sqrtsoftplus, unexpressed: ["routing by the token's id in the first layers"]}
mimo_v2_flash:
  shape: [48, 4096, 16384, 64, 4, 192, 152576]
  defaults: {num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 1,
             v_head_dim: 128, sliding_window: 129, sliding_window_pattern: 6}
  names: {num_experts: n_routed_experts, rms_norm_eps: layernorm_epsilon}
  traits: {qkv_bias: $attention_bias, value_head_dim: $v_head_dim, moe.balancing: bias}
  mixers: periodic_windows
  experts: listed
  numerics: {norm_epsilon: 1.0e-5, rotary_base: 5000000, window_rotary_base: 10000, rotary_share: 0.334,
             router_score: sigmoid, unexpressed: [scaled values]}
minimax_m3_vl_text:
  shape: [60, 6144, 3072, 64, 4, 128, 200064]
  defaults: {num_experts: 128, num_experts_per_tok: 4, dense_intermediate_size: 12288, shared_intermediate_size: 3072,
             index_n_heads: 4, index_head_dim: 128, index_block_size: 128, index_topk_blocks: 16}
  names: {num_experts: num_local_experts}
  ignores: [moe_intermediate_size, n_shared_experts, index_local_blocks]
  traits: {qk_norm: head, ffn_hidden: $dense_intermediate_size, mtp_layers: $num_nextn_predict_layers,
           moe.expert_ffn_hidden: $intermediate_size, moe.shared_ffn_hidden: $shared_intermediate_size, moe.balancing: bias}
  experts: listed
  numerics: {rotary_base: 5000000, zero_centered_norm: true, activation: quick_gelu, fixed_activation: true,
             activation_limit: 7, gate_offset: 1, router_score: sigmoid, router_scale: 2, router_loss_weight: 0.001}
step3p5:
  shape: [45, 4096, 11264, 64, 8, 128, 128815]
  defaults: {num_experts: 288, num_experts_per_tok: 8, moe_intermediate_size: 1280, share_expert_dim: 1280,
             first_k_dense_replace: 3}
  names: {num_experts: n_routed_experts moe_num_experts, num_experts_per_tok: moe_top_k, share_expert_dim: share_expert_dims,
          num_key_value_heads: num_attention_groups, routed_scaling_factor: moe_router_scaling_factor}
  ignores: [n_shared_experts, rope_theta]  # the last is a list, with an entry for each layer
  traits: {<<: *biased, qk_norm: head, head_gate: true, mlp_bias: $mlp_bias, mtp_layers: $num_nextn_predict_layers,
           moe.shared_ffn_hidden: $share_expert_dim, moe.balancing: bias}
  mixers: listed_windows
  experts: listed
  numerics: {norm_epsilon: 1.0e-5, zero_centered_norm: true, router_score: sigmoid,
             unexpressed: [a rotary and an activation limit for each layer]}

# LayerNorm and a plain MLP
gpt_neox:
  shape: [44, 6144, 24576, 64, 0, 0, 50432]
  defaults: {attention_bias: true, use_parallel_residual: true}
  ignores: &plain_heads [head_dim, num_key_value_heads]
  traits: {<<: [*biased, &classic {norm: layernorm, gated_mlp: false, qkv_bias: true, attention_out_bias: true, mlp_bias: true}]}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu, rotary_share: 0.25}
gpt2:
  shape: [12, 768, 0, 12, 0, 0, 50257]
  defaults: {tie_word_embeddings: true, max_position_embeddings: 1024, attn_pdrop: 0.1, resid_pdrop: 0.1}
  names: &gpt2_names {num_hidden_layers: n_layer, hidden_size: n_embd, num_attention_heads: n_head,
                      intermediate_size: n_inner, max_position_embeddings: n_positions}
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {<<: *classic, learned_positions: $max_position_embeddings}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu_tanh}
gpt_bigcode: {like: gpt2, defaults: {multi_query: true}, traits: {kv_heads: [$multi_query, 1]}}
gptj:
  shape: [28, 4096, 0, 16, 0, 0, 50400]
  names: *gpt2_names
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {norm: layernorm, gated_mlp: false, mlp_bias: true, head_bias: true, parallel_block: true}
  defaults: {rotary_dim: 64}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu_tanh, rotary_interleaved: true}
codegen: {like: gptj}
opt:
  shape: [12, 768, 3072, 12, 0, 0, 50272]
  defaults: {tie_word_embeddings: true, max_position_embeddings: 2048, dropout: 0.1, enable_bias: true,
             layer_norm_elementwise_affine: true}
  names: {intermediate_size: ffn_dim}
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {<<: *classic, qkv_bias: $enable_bias, attention_out_bias: $enable_bias, mlp_bias: $enable_bias}
  numerics: {norm_epsilon: 1.0e-5, activation: relu}
bloom:
  shape: [2, 64, 0, 8, 0, 0, 250880]
  defaults: {tie_word_embeddings: true}
  names: {num_hidden_layers: n_layer, hidden_size: n_embed, num_attention_heads: n_head}
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {<<: *classic, embedding_norm: true}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu_tanh, rotary_share: 0, unexpressed: [ALiBi positions]}
falcon:
  shape: [32, 4544, 0, 71, 0, 0, 65024]
  defaults: {tie_word_embeddings: true, multi_query: true, parallel_attn: true}
  names: {hidden_size: n_embed, intermediate_size: ffn_hidden_size, num_key_value_heads: num_kv_heads}
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {<<: *classic, qkv_bias: $bias, attention_out_bias: $bias, mlp_bias: $bias}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu}
mpt:
  shape: [24, 2048, 0, 16, 0, 0, 50368]
  defaults: {tie_word_embeddings: true, expansion_ratio: 4}
  names: {num_hidden_layers: n_layers, hidden_size: d_model, num_attention_heads: n_heads}
  ignores: [head_dim, num_key_value_heads, intermediate_size]
  traits: {norm: layernorm, norm_weights: scale, gated_mlp: false}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu, rotary_share: 0, unexpressed: [ALiBi positions]}
starcoder2:
  shape: [30, 3072, 12288, 24, 2, 0, 49152]
  defaults: {tie_word_embeddings: true, use_bias: true}
  traits: {<<: [*use_bias, *classic]}
  mixers: windows
  numerics: {norm_epsilon: 1.0e-5, activation: gelu_tanh, init_std: 0.018042}
phi:
  shape: [24, 2048, 8192, 32, 0, 0, 51200]
  traits: {<<: *classic, head_bias: true, parallel_block: true, qk_norm: [$qk_layernorm, head]}
  numerics: {norm_epsilon: 1.0e-5, activation: gelu_tanh, rotary_share: 0.5}

# Hybrids and encoder-decoders
nemotron_h:
  shape: [4, 4096, 21504, 32, 8, 128, 131072]
  defaults: {hybrid_override_pattern: ME*-, mamba_num_heads: 128, mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8,
             conv_kernel: 4, chunk_size: 128, num_experts: 8, num_experts_per_tok: 2, moe_intermediate_size: 7688,
             moe_shared_expert_intermediate_size: 7688}
  names: {num_experts: n_routed_experts, n_groups: mamba_n_groups, conv_kernel: mamba_d_conv, chunk_size: mamba_chunk_size,
          layer_types: layers_block_type}
  ignores: [tie_word_embeddings]
  traits: {gated_mlp: false, mlp_bias: $mlp_bias, moe.shared_ffn_hidden: $moe_shared_expert_intermediate_size,
           mamba.heads: $mamba_num_heads, mamba.head_dim: $mamba_head_dim, mamba.state_dim: $ssm_state_size,
           mamba.groups: $n_groups, mamba.conv_kernel: $conv_kernel, mamba.chunk: $chunk_size, moe.latent_hidden: "$moe_latent_size?",
           moe.balancing: bias}
  mixers: one_part_a_layer
  numerics: {norm_epsilon: 1.0e-5, activation: squared_relu, rotary_share: 0, router_score: sigmoid}
t5:
  shape: [6, 512, 2048, 8, 0, 64, 32128]
  defaults: {tie_word_embeddings: true, dropout_rate: 0.1, feed_forward_proj: relu}
  names: {num_hidden_layers: num_layers, hidden_size: d_model, intermediate_size: d_ff, num_attention_heads: num_heads,
          head_dim: d_kv}
  ignores: [num_key_value_heads, intermediate_size]
  numerics: {activation: relu, init_std: null, rotary_share: 0, attention_scale: 1,
             unexpressed: [relative position biases]}
mt5:
  like: t5
  shape: [8, 512, 1024, 6, 0, 64, 250112]
  defaults: {tie_word_embeddings: false, feed_forward_proj: gated-gelu}  # as its checkpoints are stored
  numerics: {activation: gelu_tanh}
