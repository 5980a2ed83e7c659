"""The numerics of a Hugging Face config: what it says, over what its class does where it says nothing."""

from collections.abc import Mapping
from typing import Any

from planner.inputs.settings import Settings

Values = dict[str, Any]

_LLAMA = {"rotary_base": 10000, "norm_epsilon": 1e-6, "activation": "silu", "init_std": 0.02}
_PLAIN_ROUTER = {"router_score": "softmax", "router_normalized": True}

# Our key, and its spellings. The first that a config sets wins.
_NUMBERS = {
    "norm_epsilon": ("layer_norm_epsilon", "rms_norm_eps", "layer_norm_eps", "norm_eps", "norm_epsilon"),
    "init_std": ("initializer_range", "init_std"),
    "activation_limit": ("swiglu_limit",),
    "attention_softcap": ("attn_logit_softcapping",),
    "logit_softcap": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "attention_scale": ("attention_multiplier",),
    "router_scale": ("routed_scaling_factor",),
    "router_loss_weight": ("router_aux_loss_coef", "aux_loss_alpha"),
    "router_z_loss_weight": ("router_z_loss_coef",),
}
_DROPOUTS = {
    "hidden_dropout": ("resid_pdrop", "residual_dropout", "hidden_dropout", "dropout", "dropout_rate"),
    "attention_dropout": ("attention_dropout", "attn_pdrop", "dropout_rate"),
}
_ACTIVATION_KEYS = (
    "hidden_activation",
    "mlp_hidden_act",
    "hidden_act",
    "activation_function",
    "activation",
    "dense_act_fn",
    "feed_forward_proj",
)
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gated-gelu": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "squared_relu",
}
# Config keys that no key of ours holds, with the value at which each does nothing.
_UNEXPRESSED = {
    "residual_multiplier": (1, "a multiplier on each residual branch"),
    "logits_scaling": (1, "scaled logits"),
    "logit_scale": (1, "scaled logits"),
    "clip_qkv": (None, "clipped queries, keys and values"),
    "alibi": (False, "ALiBi positions"),
    "router_jitter_noise": (0, "noise on the router's input"),
    "use_parallel_residual": (False, "attention and the MLP side by side"),
    "scale_attn_by_inverse_layer_idx": (False, "attention scaled by the layer's number"),
    "scale_attn_weights": (True, "unscaled attention"),
    "do_layer_norm_before": (True, "norms after attention and the MLP, not before"),
}
_YARN_KEYS = ("beta_fast", "beta_slow")
_NO_EFFECT = {"rotary_share": 1, "router_scale": 1, "embedding_scale": 1, "router_z_loss_weight": 0}


def numerics(config: Settings, of_class: Mapping[str, Any], model: Values) -> Values:
    """`of_class` is the family's `numerics` entry, and `model` the shape that was read."""
    values = {**_LLAMA, **_PLAIN_ROUTER, **of_class}
    unexpressed = list(values.get("unexpressed") or ())
    for key, spellings in _NUMBERS.items():
        if config.states(*spellings):
            values[key] = config.number(*spellings)
        elif any(spelling in config.values for spelling in spellings) and key.endswith("softcap"):
            values[key] = None  # a null turns the class's cap off
    for key, (harmless, what) in _UNEXPRESSED.items():
        if config.raw(key) not in (None, harmless):
            unexpressed.append(what)
    _read_activation(config, values, unexpressed)
    _read_positions(config, model, values, unexpressed)
    _read_scales(config, model, values)
    _read_router(config, model, values, unexpressed)
    if model.get("dropout"):
        for key, spellings in _DROPOUTS.items():
            values[key] = max(config.number(spelling) for spelling in spellings)
    values["unexpressed"] = list(dict.fromkeys(unexpressed)) or None
    return {key: value for key, value in values.items() if value not in (None, _NO_EFFECT.get(key))}


def routing_groups(config: Settings) -> Values:
    """The keys of `moe` for node-limited routing. Greedy routing ignores the groups that its config lists."""
    groups = config.count_or_zero("n_group")
    top_groups = config.count_or_zero("topk_group")
    if 0 < top_groups < groups and config.word("topk_method", default="grouped") != "greedy":
        return {"groups": groups, "top_groups": top_groups}
    return {}


def _read_activation(config: Settings, values: Values, unexpressed: list[str]) -> None:
    if values.pop("fixed_activation", False):
        return
    name = config.word(*_ACTIVATION_KEYS) if config.states(*_ACTIVATION_KEYS) else values["activation"]
    values["activation"] = name if name in _ACTIVATIONS.values() else _ACTIVATIONS.get(name)
    if values["activation"] is None:
        unexpressed.append(f"the activation {name[:40]!r}")


def _read_scales(config: Settings, model: Values, values: Values) -> None:
    if values.get("embedding_scale") == "sqrt_hidden":
        values["embedding_scale"] = model["hidden"] ** 0.5
    if config.number("query_pre_attn_scalar") not in (0, model.get("head_dim")):
        values["attention_scale"] = config.number("query_pre_attn_scalar") ** -0.5


def _read_router(config: Settings, model: Values, values: Values, unexpressed: list[str]) -> None:
    if "moe" not in model:
        values |= {key: None for key in values if key.startswith("router_")}
        return
    values["router_normalized"] = config.on("norm_topk_prob", default=values["router_normalized"])
    score = config.word("scoring_func", default=values["router_score"])
    values["router_score"] = score if score in ("softmax", "sigmoid") else None
    if values["router_score"] is None:
        unexpressed.append(f"the router's score function {score[:40]!r}")
    if config.on("seq_aux"):
        values["router_loss_scope"] = "sequence"


def _read_positions(config: Settings, model: Values, values: Values, unexpressed: list[str]) -> None:
    if model.get("learned_positions") or values.get("rotary_share") == 0:
        values["rotary_base"] = None
        return
    # transformers 5 gathers these in `rope_parameters`, for each type of layer where they differ.
    rope = config.section("rope_scaling" if config.states("rope_scaling") else "rope_parameters")
    if config.states("rope_local_base_freq"):
        values["window_rotary_base"] = config.number("rope_local_base_freq")
    if rope.states("full_attention"):
        windowed = rope.section("sliding_attention")
        values["window_rotary_base"] = windowed.number("rope_theta") or values.get("window_rotary_base")
        rope = rope.section("full_attention")
    for source in (config, rope):
        values["rotary_base"] = source.number("rope_theta", "rotary_emb_base", default=values["rotary_base"])
        share = values.get("rotary_share", 1)
        values["rotary_share"] = source.number("partial_rotary_factor", "rotary_pct", default=share)
    if "mla" in model:
        values["rotary_share"] = None  # its rotary part has a width of its own
    elif config.count_or_zero("rotary_dim"):
        values["rotary_share"] = config.count_or_zero("rotary_dim") / model["head_dim"]
    if rope.values:
        values["rotary_scaling"] = _scaling(config, rope, unexpressed)
    if "no_rope_layer_interval" in config.defaults:
        values["no_rotary_period"] = config.need("no_rope_layer_interval")
    is_as_the_rest = values.get("window_rotary_base") == values["rotary_base"] and not values.get("rotary_scaling")
    if is_as_the_rest or "sliding_window" not in model:
        values["window_rotary_base"] = None


def _scaling(config: Settings, rope: Settings, unexpressed: list[str]) -> Values | None:
    kind = rope.word("rope_type", "type", default="default")
    if rope.states("mrope_section"):
        unexpressed.append("rotary sections for an image's axes")
    if rope.states("llama_4_scaling_beta"):
        unexpressed.append("queries scaled by their position")
    if kind in ("default", "mrope"):
        return None
    if kind not in ("linear", "llama3", "yarn") or rope.states("attention_factor") or not rope.states("factor"):
        unexpressed.append(f"this config's {kind[:40]!r} rotary scaling")
        return None
    scaling: Values = {"kind": kind, "factor": rope.number("factor")}
    if kind == "linear":
        return scaling
    holder = config if config.states("original_max_position_embeddings") else rope
    original = holder.count_or_zero("original_max_position_embeddings")
    scaling["original_positions"] = original or config.need("max_position_embeddings")
    if kind == "llama3":
        scaling["low_frequency_factor"] = rope.number("low_freq_factor", default=1)
        scaling["high_frequency_factor"] = rope.number("high_freq_factor", default=4)
        return scaling
    scaling |= {key: rope.number(key) for key in _YARN_KEYS if rope.number(key)}
    if rope.number("mscale") and rope.number("mscale_all_dim"):  # transformers reads them only as a pair
        scaling |= {"mscale": rope.number("mscale"), "mscale_all_dim": rope.number("mscale_all_dim")}
    return scaling | {"truncate": rope.on("truncate", default=True)}
