"""The model of a MindFormers config. Its layers are Megatron's, so its keys are read as Megatron's arguments."""

import re
from typing import Any

from planner.frameworks.megatron.read_model import fill_model
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings

_NAMES = {
    "num_layers": "num_hidden_layers num_layers",
    "num_attention_heads": "num_attention_heads num_heads",
    "num_key_value_heads": "num_key_value_heads n_kv_heads num_query_groups multi_query_group_num",
    "ffn_hidden_size": "intermediate_size ffn_hidden_size",
    "kv_channels": "head_dim kv_channels",
    "add_qkv_bias": "qkv_has_bias add_qkv_bias attention_bias",
    "add_dense_bias": "attn_proj_has_bias",
    "num_experts": "n_routed_experts num_experts num_moe_experts num_local_experts expert_num",
    "moe_router_topk": "num_experts_per_tok moe_router_topk num_experts_chosen",
    "n_shared_experts": "n_shared_experts shared_expert_num",
    "mtp_num_layers": "num_nextn_predict_layers mtp_num_layers mtp_depth",
}
_LLAMA: dict[str, Any] = {
    "gated_linear_unit": True,
    "normalization": "rmsnorm",
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
_QWEN3 = {"qk_layernorm": True, "vocab_size": 151936, "num_attention_heads": 32}
# The defaults of each family's config class in mindformers 2.1.0, by model_type or the legacy type.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "hidden_size": 4096, "num_layers": 32, "num_attention_heads": 32},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": _QWEN3
    | {"hidden_size": 4096, "ffn_hidden_size": 22016, "num_layers": 32, "num_key_value_heads": 32, "kv_channels": 128},
    "qwen3moe": _QWEN3
    | {"hidden_size": 2048, "ffn_hidden_size": 6144, "num_layers": 24, "num_key_value_heads": 4}
    | {"num_experts": 128, "moe_router_topk": 8, "moe_intermediate_size": 768},
    "deepseekv3": {"vocab_size": 129280, "hidden_size": 7168, "ffn_hidden_size": 18432, "num_layers": 61}
    | {"num_attention_heads": 128, "multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"num_experts": 256, "moe_router_topk": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"first_k_dense_replace": 3, "mtp_num_layers": 1},
}


def fill_shape(reading: Reading, file: Settings, section: str = "model.model_config") -> None:
    own = file.section(section)
    family = re.sub(r"_|config$", "", own.word("model_type", "type"))
    borrows = file.has("pretrained_model_dir") and not (family and own.has("hidden_size"))
    if borrows or not (own.has("hidden_size") or family in _FAMILIES):
        reading.unknown["model"] = "the file leaves the model's sizes to a Hugging Face config or its class"
        return
    legacy_moe = file.section("moe_config").values
    args = own.with_defaults({str(key): value for key, value in legacy_moe.items()}).renamed(_NAMES)
    defaults = _LLAMA | _FAMILIES.get(family, {})
    if "q_lora_rank" in own.values:  # null means that there is none
        defaults.pop("q_lora_rank", None)
    args = args.with_defaults(defaults | {"multi_latent_attention": own.has("kv_lora_rank") or family == "deepseekv3"})
    try:
        derived = {
            "untie_embeddings_and_output_weights": own.on(
                "untie_embeddings_and_output_weights", default=not own.on("tie_word_embeddings")
            ),
            "ffn_hidden_size": args.count("ffn_hidden_size") or _legacy_width(args),
            "sliding_window": own.count("sliding_window") if own.on("use_sliding_window") else None,
            "num_experts": count if (count := args.count("num_experts", default=1, least=0)) > 1 else None,
            "num_key_value_heads": None if args.on("multi_latent_attention") else args.count("num_key_value_heads"),
        }
    except Unknown as why:
        reading.unknown["model"] = str(why)
        return
    reading.values["model"] = {"name": str(file.raw("trainer.model_name") or family or "model")}
    fill_model(reading, args.with_values(derived))
    if family not in _FAMILIES:
        reading.notes.append(
            "where the file is silent, the model's layers are taken to be a Llama's; --model gives others"
        )


def _legacy_width(args: Settings) -> int:
    """Llama's rule, with the 0.01 that MindFormers adds to the multiplier."""
    width, multiple = 4 * args.need("hidden_size"), args.count("multiple_of", default=256)
    if multiplier := args.number("ffn_dim_multiplier"):
        width = int((multiplier + 0.01) * width)
    return -(-int(2 * width / 3) // multiple) * multiple
