"""What configs/huggingface.yaml cannot say about a family.

Each function amends the model's values, and takes and returns the kinds of its layers.
"""

from collections.abc import Callable
from typing import Any

from planner.inputs.huggingface.layers import listed_kinds
from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

Values = dict[str, Any]
Kinds = list[str]

OPT_UNUSED_POSITIONS = 2  # its table starts with these rows
_V4_MIXERS = {
    "sliding_attention": "window",
    "compressed_sparse_attention": "csa",
    "heavily_compressed_attention": "hca",
}
_V4_MIXER_OF_RATIO = {"0": "window", "4": "csa", "128": "hca"}  # as its makers' own files list the layers


def _falcon(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    is_new = config.on("new_decoder_architecture")
    multi_query = config.on("multi_query")
    if not is_new:
        model["kv_heads"] = 1 if multi_query else model["heads"]
    norms = config.count("num_ln_in_parallel_attn", default=2 if is_new else 1)
    model["parallel_block"] = config.on("parallel_attn") and norms == 1
    return kinds


def _opt(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    if config.count("word_embed_proj_dim", default=model["hidden"]) != model["hidden"]:
        raise InputError("word_embed_proj_dim: the planner does not model embeddings narrower than hidden_size")
    model["learned_positions"] = config.need("max_position_embeddings") + OPT_UNUSED_POSITIONS
    if not config.on("layer_norm_elementwise_affine"):
        model["norm_weights"] = "none"
    return kinds


def _mpt(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    model["ffn_hidden"] = int(config.number("expansion_ratio") * model["hidden"])
    return kinds


def _t5(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    model["gated_mlp"] = config.word("feed_forward_proj").startswith("gated")
    shared = {key: model[key] for key in ("hidden", "ffn_hidden", "heads", "head_dim", "gated_mlp")}
    model["encoders"] = [{"name": "encoder", "kind": "text", "norm": "rmsnorm", "layers": len(kinds), **shared}]
    return ["attention+cross+mlp"] * config.count("num_decoder_layers", default=len(kinds), most=MAX_LAYERS)


def _with_mixers(kinds: Kinds, mixers: list[str]) -> Kinds:
    return [f"{mixer}+{kind.partition('+')[2]}" for mixer, kind in zip(mixers, kinds, strict=True)]


def _overrides(config: Settings, kinds: Kinds, mixer: str) -> Settings:
    """What `per_layer_config`, which transformers writes when it saves a config, sets for the layers with a mixer."""
    by_layer = config.raw("per_layer_config") or {}
    if not isinstance(by_layer, dict):
        raise InputError(f"{config.spell('per_layer_config')}: expected keys and values")
    by_index = {str(index).lstrip("0") or "0": values for index, values in by_layer.items()}
    own = [by_index.get(str(index), {}) for index, kind in enumerate(kinds) if kind.startswith(f"{mixer}+")]
    if any(values != own[0] for values in own):
        raise InputError(f"{config.spell('per_layer_config')}: the planner needs all {mixer} layers to be alike")
    return Settings(own[0] if own else {}, lambda key: config.spell(f"per_layer_config.{key}"))


def _gemma4(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    """The config's plain keys describe the windowed layers, and ours the full ones."""
    kinds = [*kinds[:-1], kinds[-1].replace("window", "attention")]  # the class insists on it
    model["window_attention"] = {"kv_heads": model["kv_heads"], "head_dim": model["head_dim"], "keys_are_values": False}
    model["keys_are_values"] = config.on("attention_k_eq_v")
    head_dim = config.need("global_head_dim")
    kv_heads = config.count("num_global_key_value_heads")
    if config.states("per_layer_config"):
        full = _overrides(config, kinds, "attention")
        model["head_dim"] = full.count("head_dim", default=model["head_dim"])
        model["kv_heads"] = full.count("num_key_value_heads", default=model["kv_heads"])
    else:
        model["head_dim"] = head_dim
        if kv_heads and model["keys_are_values"]:
            model["kv_heads"] = kv_heads

    input_vocab = config.need("vocab_size_per_layer_input")
    if input_width := config.count_or_zero("hidden_size_per_layer_input"):
        model["per_layer_input"] = {"width": input_width, "vocab": input_vocab}
    borrowing = config.count("num_kv_shared_layers", default=0, least=0, most=len(kinds) - 1)
    is_wide = config.on("use_double_wide_mlp")
    if borrowing and is_wide and kinds[-1].endswith("moe"):
        raise InputError(f"{config.spell('use_double_wide_mlp')}: the planner does not model it beside experts")
    for index in range(len(kinds) - borrowing, len(kinds)):
        kind = kinds[index].replace("+mlp", "+wide_mlp") if is_wide else kinds[index]
        kinds[index] = f"borrowed_{kind}"
    return kinds


def _mimo(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    """transformers builds the released model whatever its makers' keys say. Here those keys count."""
    layers = len(kinds)
    if config.states("hybrid_layer_pattern") and not config.states("layer_types"):
        kinds = _with_mixers(
            kinds, listed_kinds(config, "hybrid_layer_pattern", {"0": "attention", "1": "window"}, layers)
        )
    elif not config.states("layer_types"):
        kinds[0] = kinds[0].replace("window", "attention")
    model["attention_sinks"] = config.on("add_full_attention_sink_bias")
    model["window_attention"] = {
        "heads": config.count("swa_num_attention_heads"),
        "kv_heads": config.count("swa_num_key_value_heads", default=2 * model["kv_heads"]),
        "head_dim": config.count("swa_head_dim"),
        "attention_sinks": config.on("add_swa_attention_sink_bias", default=True),
    }
    if config.count("swa_v_head_dim", default=model["value_head_dim"]) != model["value_head_dim"]:
        raise InputError(f"{config.spell('swa_v_head_dim')}: the planner needs it to equal v_head_dim")
    return kinds


def _step(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    heads = config.count("num_sliding_attention_heads", "attention_other_setting.num_attention_heads")
    config.accept("attention_other_setting")  # the class reads only its heads
    heads = _overrides(config, kinds, "window").count("num_attention_heads") or heads
    if heads not in (None, model["heads"]):
        model["window_attention"] = {"heads": heads}
    if config.states("moe_layers_enum") and not config.states("mlp_layer_types"):
        routed = set(config.counts("moe_layers_enum"))
        mixers = [kind.partition("+")[0] for kind in kinds]
        return [f"{mixer}+{'moe' if index in routed else 'mlp'}" for index, mixer in enumerate(mixers)]
    return kinds


def _minimax_m3(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    layers = len(kinds)
    frequency = "sparse_attention_config.sparse_attention_freq"
    mixers = ["attention"] * layers
    if config.states("layer_types"):
        mixers = listed_kinds(
            config, "layer_types", {"full_attention": "attention", "indexed_attention": "sparse"}, layers
        )
    elif config.states(frequency):
        mixers = listed_kinds(config, frequency, {"0": "attention", "1": "sparse"}, layers)

    def size(makers_key: str, key: str) -> int:
        return config.need(f"sparse_attention_config.sparse_{makers_key}", f"index_{key}")

    blocks = size("topk_blocks", "topk_blocks")
    model["sparse_attention"] = {
        "index_heads": size("num_index_heads", "n_heads"),
        "index_head_dim": size("index_dim", "head_dim"),
        "selected_keys": blocks * size("block_size", "block_size"),
    }
    config.accept("sparse_attention_config")  # the rest is about how blocks are scored
    return _with_mixers(kinds, mixers)


def _deepseek_v4(config: Settings, model: Values, kinds: Kinds) -> Kinds:
    layers = len(kinds)
    if config.states("layer_types"):
        mixers = listed_kinds(config, "layer_types", _V4_MIXERS, layers)
    elif config.states("compress_ratios"):
        mixers = listed_kinds(config, "compress_ratios", _V4_MIXER_OF_RATIO, layers)
    else:  # two heavily compressed layers, then the two kinds in turn
        mixers = ["csa" if index > 2 and index % 2 else "hca" for index in range(layers)]
    model["kv_heads"] = 1
    model["compressed_attention"] = {
        "q_lora_rank": config.need("q_lora_rank"),
        "output_groups": config.need("o_groups"),
        "output_rank": config.need("o_lora_rank"),
        "sparse_ratio": config.count("compress_rate_csa", "compress_rates.compressed_sparse_attention"),
        "heavy_ratio": config.count("compress_rate_hca", "compress_rates.heavily_compressed_attention"),
        "index_heads": config.need("index_n_heads"),
        "index_head_dim": config.need("index_head_dim"),
        "selected_keys": config.need("index_topk"),
    }
    config.accept("num_hash_layers", "mlp_layer_types")  # routing by the token's id costs the same
    return _with_mixers(kinds, mixers)


SPECIAL: dict[str, Callable[[Settings, Values, Kinds], Kinds]] = {
    "deepseek_v4": _deepseek_v4,
    "falcon": _falcon,
    "gemma4_text": _gemma4,
    "mimo_v2_flash": _mimo,
    "minimax_m3_vl_text": _minimax_m3,
    "mpt": _mpt,
    "mt5": _t5,
    "opt": _opt,
    "step3p5": _step,
    "t5": _t5,
}
