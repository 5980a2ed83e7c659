"""The model of a MindFormers config. Its layers are Megatron's, so its keys are read as Megatron's arguments."""

import re
from typing import Any

from planner.frameworks.megatron.read_model import fill_model, model_changes
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings
from simulator.arithmetic import ceil_div
from simulator.errors import InputError

# Megatron's names, and those that MindFormers' families, old and new, use for them.
_NAMES = {
    "num_layers": "num_hidden_layers num_layers",
    "num_attention_heads": "num_attention_heads num_heads",
    "num_key_value_heads": "num_key_value_heads n_kv_heads num_query_groups multi_query_group_num",
    "ffn_hidden_size": "intermediate_size ffn_hidden_size",
    "kv_channels": "head_dim kv_channels",
    "add_qkv_bias": "qkv_has_bias add_qkv_bias attention_bias",
    "add_dense_bias": "attn_proj_has_bias",
    "qk_layernorm": "qk_layernorm use_qk_norm",
    "post_norm": "sandwich_norm",
    "num_experts": "n_routed_experts num_experts num_moe_experts num_local_experts expert_num",
    "moe_router_topk": "num_experts_per_tok moe_router_topk num_experts_chosen",
    "n_shared_experts": "n_shared_experts shared_expert_num",
    "shared_expert_gate": "use_shared_expert_gating",
    "mtp_num_layers": "num_nextn_predict_layers mtp_num_layers mtp_depth",
    "moe_router_enable_expert_bias": "moe_router_enable_expert_bias balance_via_topk_bias",
    "moe_router_score_function": "moe_router_score_function scoring_func",
    "moe_aux_loss_coeff": "moe_aux_loss_coeff router_aux_loss_coef",
    "mtp_loss_scaling_factor": "mtp_loss_factor mtp_loss_scaling_factor",
    "norm_epsilon": "rms_norm_eps layernorm_epsilon",
    "init_method_std": "initializer_range init_method_std",
    "rotary_base": "rope_theta theta rotary_base",
    "activation_func": "hidden_act",
}
# The keys of YaRN, which stand in `rope_scaling` or beside it.
_YARN_NAMES = {
    "rotary_scaling_factor": "rope_scaling.factor rotary_scaling_factor scaling_factor",
    **{
        name: f"rope_scaling.{name} {name}"
        for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    },
}
# Numerics whose default differs between families, so that only a stated one is known; and the setting that states it.
_FAMILY_NUMERICS = {
    "rotary_base": "rotary_base",
    "norm_epsilon": "norm_epsilon",
    "init_std": "init_method_std",
    "router_score": "moe_router_score_function",
    "router_normalized": "norm_topk_prob",
    "router_loss_weight": "moe_aux_loss_coeff",
    "mtp_loss_weight": "mtp_loss_scaling_factor",
}
_LOSS_TYPES = {"gbs_aux_loss": "global_aux_loss", "sub_seq_aux_loss": "aux_loss"}
_LLAMA: dict[str, Any] = {
    "gated_linear_unit": True,
    "activation_func": "silu",
    "normalization": "rmsnorm",
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
_QWEN3: dict[str, Any] = {
    "qk_layernorm": True,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "norm_epsilon": 1e-6,
    "rotary_base": 10000,
}
_DEEPSEEK_V3: dict[str, Any] = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "ffn_hidden_size": 18432,
    "num_layers": 61,
    "num_attention_heads": 128,
    "multi_latent_attention": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "num_experts": 256,
    "moe_router_topk": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "mtp_num_layers": 1,
    "n_group": 8,
    "topk_group": 4,
    "moe_router_enable_expert_bias": True,
    "moe_router_score_function": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "norm_epsilon": 1e-6,
    "rotary_base": 10000,
}
# The defaults of each family's config class in mindformers 2.1.0, by model_type or the legacy type.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "hidden_size": 4096, "num_layers": 32, "num_attention_heads": 32},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {
        **_QWEN3,
        "hidden_size": 4096,
        "ffn_hidden_size": 22016,
        "num_layers": 32,
        "num_key_value_heads": 32,
        "kv_channels": 128,
    },
    "qwen3moe": {
        **_QWEN3,
        "hidden_size": 2048,
        "ffn_hidden_size": 6144,
        "num_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_router_topk": 8,
        "moe_intermediate_size": 768,
        "moe_router_score_function": "softmax",
        "norm_topk_prob": False,
    },
    "deepseekv3": _DEEPSEEK_V3,
    "telechat3moe": {
        **_DEEPSEEK_V3,
        "vocab_size": 131072,
        "hidden_size": 2560,
        "ffn_hidden_size": 7680,
        "num_layers": 4,
        "num_attention_heads": 32,
        "num_experts": 192,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 2.8,
    },
}


def refuse_inference(file: Settings) -> None:
    if file.word("run_mode") in ("predict", "eval"):
        raise InputError(
            f"this is MindFormers' config for run_mode {file.word('run_mode')}, and the planner plans training\n"
            "give the model's config for pre-training or fine-tuning"
        )


def fill_shape(reading: Reading, file: Settings, section: str) -> None:
    """`section` is where the file has the model's keys. A legacy file has the experts' in `moe_config`."""
    own = file.flattened("moe_config", section)
    family = re.sub(r"_|config$", "", own.word("model_type", "type"))
    args = own.renamed(_NAMES)
    borrows = file.has("pretrained_model_dir") and not (family and own.has("hidden_size"))
    if borrows or not (own.has("hidden_size") or family in _FAMILIES):
        fill_named_model(reading, file.peek("pretrained_model_dir"))
        if "model" in reading.unknown:
            reading.unknown["model"] = "the file leaves the model's sizes to a Hugging Face config or its class"
        model_changes(reading, args)
        return
    try:
        args = _as_megatrons(args, family)
    except Unknown as why:
        reading.unknown["model"] = str(why)
        return
    reading.values["model"] = {"name": str(file.raw("trainer.model_name") or family or "model")}
    fill_model(reading, args)
    numerics = reading.values["model"]["numerics"]
    for key, name in _FAMILY_NUMERICS.items():
        if not args.has(name):
            numerics.pop(key, None)
    if args.uses("extend_method", "rope_ratio") and args.word("rope_ratio") != "1":  # legacy ways to scale the rotary
        numerics.pop("rotary_base", None)
    if family not in _FAMILIES:
        reading.notes.append(
            "where the file is silent, the model's layers are taken to be a Llama's; --model gives others"
        )


def _as_megatrons(args: Settings, family: str) -> Settings:
    defaults = _LLAMA | _FAMILIES.get(family, {})
    if "q_lora_rank" in args.values:  # null means that there is none
        defaults.pop("q_lora_rank", None)
    args = args.with_defaults({"multi_latent_attention": args.has("kv_lora_rank")} | defaults)
    is_latent = args.on("multi_latent_attention")
    if is_latent:
        args = args.renamed(_YARN_NAMES)
    experts = args.count("num_experts", default=1, least=0)
    loss_type = args.word("moe_router_load_balancing_type", default="aux_loss")
    is_untied = args.on("untie_embeddings_and_output_weights", default=not args.on("tie_word_embeddings"))
    return args.with_values(
        {
            "untie_embeddings_and_output_weights": is_untied,
            "ffn_hidden_size": args.count("ffn_hidden_size") or _legacy_width(args),
            "sliding_window": args.count("sliding_window") if args.on("use_sliding_window") else None,
            "num_experts": experts if experts > 1 else 0,
            "num_key_value_heads": None if is_latent else args.count("num_key_value_heads"),
            "moe_router_load_balancing_type": _LOSS_TYPES.get(loss_type, loss_type),
        }
    )


def _legacy_width(args: Settings) -> int:
    """Llama's rule, with the 0.01 that MindFormers adds to the multiplier."""
    width = 4 * args.need("hidden_size")
    multiple = args.count("multiple_of", default=256)
    if multiplier := args.number("ffn_dim_multiplier"):
        width = int((multiplier + 0.01) * width)
    return ceil_div(int(2 * width / 3), multiple) * multiple
