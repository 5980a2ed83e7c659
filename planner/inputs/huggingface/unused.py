"""Names the keys of a model's config that may change its shape, and that the reader did not use."""

from planner.inputs.accounting import LONGEST_NAME, NAMES_IN_A_WARNING, looks_decisive
from planner.inputs.settings import Settings, is_off

# Keys that look as if they decided the shape, and do not. Most are copies of other keys that old files still hold.
HARMLESS = frozenset(
    """
    _attn_implementation _attn_implementation_autoset _sliding_window_pattern attention_chunk_size attention_head_dim
    attention_softmax_in_fp32 attention_value_scale attn_implementation attn_scale attn_temperature_tuning
    cache_implementation embd_pdrop ep_size expert_dtype experts_per_token full_attention_interval hidden_act
    is_decoder is_encoder_decoder is_gated_act mamba_hidden_act mamba_ssm_cache_dtype max_position_embeddings
    max_window_layers moe_shared_expert_overlap no_rope_layers original_max_position_embeddings
    position_embedding_type pretraining_tp relative_attention_max_distance relative_attention_num_buckets
    reorder_and_upcast_attn scale_attention_softmax_in_fp32 seq_length sliding_window sliding_window_pattern
    sliding_window_size sparse_attention_config summary_activation topk_method use_bidirectional_attention
    use_conv_bias use_mamba_kernels use_moe_router_bias use_routing_bias use_sliding_window
    """.split()  # noqa: SIM905
)
# These are about serving, or describe the vision tower, which has a reader of its own.
HARMLESS_PREFIXES = ("quantization_config", "vision_", "rope_", "task_specific_params", "auto_map", "text_config")
MULTI_TOKEN_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "use_mtp")


def unused_notes(config: Settings, *, has_mtp: bool) -> list[str]:
    """Call it last, once every key that counts has been asked for."""
    notes = []
    if not has_mtp and (keys := [config.spell(key) for key in MULTI_TOKEN_KEYS if config.uses(key)]):
        notes.append(f"the multi-token-prediction layers are left out ({keys[0]}); add them with mtp_layers")
    unused = []
    for name, value in config.given():
        known = name.partition(".")[0] in HARMLESS or name.startswith(HARMLESS_PREFIXES) or "mtp" in name
        if known or is_off(value) or config.was_read(name):
            continue
        if looks_decisive(name) or name.endswith("_bias"):
            unused.append(config.spell(name)[:LONGEST_NAME])
    if unused:
        listed = ", ".join(list(dict.fromkeys(unused))[:NAMES_IN_A_WARNING])
        notes.append(f"left out, though it may change the model's shape: {listed}")
    return notes
