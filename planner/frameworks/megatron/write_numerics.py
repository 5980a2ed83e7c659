"""A model's numerics as the fields of Megatron's config, and as its flags.

What the plan does not know is left out of both. What it knows to be off is there, as Megatron's own default.
"""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.writing.text import Flags
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.rules import parts_of
from simulator.spec import Framework, Model
from simulator.spec.numerics import RotaryScaling

Fields = dict[str, Any]

LOSS_TYPES = {"micro_batch": "aux_loss", "sequence": "seq_aux_loss", "global_batch": "global_aux_loss"}
LARGE_ROUTER_LOSS = 0.1  # published recipes use 0.01 or less
# Megatron has no flags for the other values of these two methods.
_FIXED_LLAMA3 = {"original_positions": 8192, "low_frequency_factor": 1, "high_frequency_factor": 4}
_FIXED_LATENT_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA3_FACTOR_OF_0_19 = 8
_LATENT_POSITIONS = 4096
# The fields whose flag has another name.
_FLAGS = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "rope_scaling": "--use-rope-scaling",
    "seq_len_interpolation_factor": "--rotary-seq-len-interpolation-factor",
    "yarn_rotary_scaling_factor": "--rotary-scaling-factor",
    "yarn_mscale": "--mscale",
    "yarn_mscale_all_dim": "--mscale-all-dim",
}
# Defaults that a flag list need not repeat.
_SILENT = {
    "rotary_percent": 1,
    "glu_linear_offset": 0,
    "rotary_scaling_factor": 1,
    "original_max_position_embeddings": _LATENT_POSITIONS,
    "yarn_correction_range_round_to_int": True,
}


def fields(model: Model) -> Fields:
    numerics = model.numerics
    stated: Fields = {
        "layernorm_epsilon": numerics.norm_epsilon,
        "hidden_dropout": numerics.hidden_dropout if model.dropout else 0.0,
        "attention_dropout": numerics.attention_dropout if model.dropout else 0.0,
        "attn_logit_softcapping": numerics.attention_softcap,
        "mtp_loss_scaling_factor": numerics.mtp_loss_weight if model.mtp_layers else None,
    }
    values = {name: value for name, value in stated.items() if value is not None}
    if numerics.norm_epsilon or numerics.zero_centered_norm:
        values["layernorm_zero_centered_gamma"] = bool(numerics.zero_centered_norm)
    if numerics.activation or numerics.activation_limit or numerics.gate_offset:
        values["activation_func_clamp_value"] = numerics.activation_limit
        values["glu_linear_offset"] = numerics.gate_offset or 0.0
    return values | rotary_fields(model) | _router_fields(model)


def position_type(model: Model) -> str:
    scaling = model.numerics.rotary_scaling
    if model.learned_positions:
        return "learned_absolute"
    if model.numerics.rotary_share == 0:
        return "none"
    if scaling and scaling.kind == "yarn" and not model.mla:  # latent attention has a YaRN of its own
        return "yarn"
    return "rope"


def rotary_fields(model: Model) -> Fields:
    numerics = model.numerics
    if position_type(model) in ("learned_absolute", "none"):
        return {}
    values: Fields = {
        "rotary_percent": numerics.rotary_share or 1.0,
        "rotary_interleaved": bool(numerics.rotary_interleaved) and not model.mla,  # which always pairs neighbours
        "no_rope_freq": numerics.no_rotary_period,
        **_scaling_fields(model, numerics.rotary_scaling),
    }
    if numerics.rotary_base is None:  # then an absent key is unknown, and not off
        return {name: value for name, value in values.items() if value not in (None, False, _SILENT.get(name))}
    return {"rotary_base": int(numerics.rotary_base), **values}


def _scaling_fields(model: Model, scaling: RotaryScaling | None) -> Fields:
    if model.mla:
        if scaling is None:  # YaRN by a factor of 1 is the plain rotary, and unlike it has a fused kernel
            return {"rotary_scaling_factor": 1.0}
        return {
            "rope_type": "yarn",
            "rotary_scaling_factor": scaling.factor,
            "original_max_position_embeddings": scaling.original_positions,
            "mscale": scaling.mscale,
            "mscale_all_dim": scaling.mscale_all_dim,
        }
    values: Fields = {"seq_len_interpolation_factor": None}
    if not is_hybrid(model):
        values["rope_scaling"] = False
    if scaling is None:
        return values
    if scaling.kind == "linear":
        return values | {"seq_len_interpolation_factor": int(scaling.factor)}
    if scaling.kind == "llama3":
        return values | {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
    return values | {
        "yarn_rotary_scaling_factor": scaling.factor,
        "yarn_original_max_position_embeddings": scaling.original_positions,
        "yarn_beta_fast": scaling.beta_fast,
        "yarn_beta_slow": scaling.beta_slow,
        "yarn_mscale": scaling.mscale,
        "yarn_mscale_all_dim": scaling.mscale_all_dim,
        "yarn_correction_range_round_to_int": scaling.truncate,
    }


def router_score(model: Model) -> str | None:
    """Megatron's router has a bias only with the sigmoid."""
    if model.numerics.router_score is None and model.moe and model.moe.balancing == "bias":
        return "sigmoid"
    return model.numerics.router_score


def _router_fields(model: Model) -> Fields:
    moe, numerics = model.moe, model.numerics
    if not moe:
        return {}
    score = router_score(model)
    stated: Fields = {
        "moe_router_score_function": score,
        "moe_router_topk_scaling_factor": numerics.router_scale,
        "moe_router_num_groups": moe.groups,
        "moe_router_group_topk": moe.top_groups,
        "moe_router_enable_expert_bias": True if moe.balancing == "bias" else None,
        "moe_z_loss_coeff": numerics.router_z_loss_weight,
    }
    values = stated if numerics.router_score else {name: value for name, value in stated.items() if value is not None}
    if score:
        values["moe_router_enable_expert_bias"] = moe.balancing == "bias"
    # A softmax before the choice leaves the top-k weights as they are. One after it makes them sum to 1.
    if score != "sigmoid" and (moe.top_k == 1 or numerics.router_normalized is not None):
        values["moe_router_pre_softmax"] = not numerics.router_normalized
    if moe.balancing == "bias" and numerics.router_bias_rate is not None:
        values["moe_router_bias_update_rate"] = numerics.router_bias_rate
    if numerics.router_loss_weight is not None:
        values["moe_aux_loss_coeff"] = numerics.router_loss_weight
    if numerics.router_loss_weight or numerics.router_loss_scope:
        values["moe_router_load_balancing_type"] = LOSS_TYPES[numerics.router_loss_scope or "micro_batch"]
    return values


def as_flags(values: Fields) -> Flags:
    flags: Flags = {}
    for name, value in values.items():
        is_default = name in _SILENT and value == _SILENT[name]
        if name == "yarn_correction_range_round_to_int":
            flags["--no-yarn-correction-range-round-to-int"] = not value
        elif is_default or value is None or isinstance(value, bool):
            flags[_flag(name)] = value is True
        else:
            flags[_flag(name)] = str(value)
    return flags


def _flag(field: str) -> str:
    return _FLAGS.get(field, "--" + field.replace("_", "-"))


def flags(model: Model) -> Flags:
    activation = model.numerics.activation
    written: Flags = {
        "--position-embedding-type": position_type(model),
        "--swiglu": model.gated_mlp and activation != "quick_gelu",
    }
    if activation:
        written["--quick-geglu"] = activation == "quick_gelu"
        written["--squared-relu"] = activation == "squared_relu"
    if model.numerics.init_std:
        written["--init-method-std"] = str(model.numerics.init_std)
    return written | as_flags(fields(model))


def lacks_fused_activation(model: Model) -> bool:
    """Whether the kernel that adds a bias and applies GELU, which is on by default, would raise for this model."""
    activation = model.numerics.activation
    if not model.gated_mlp:
        return activation == "squared_relu" or model.moe is not None
    has_dense_mlp = "mlp" in parts_of(model) or bool(model.moe and model.moe.shared_ffn_hidden)
    return activation == "quick_gelu" and has_dense_mlp


def notes(model: Model) -> Iterator[str]:
    weight = model.numerics.router_loss_weight
    if model.moe and weight and weight > LARGE_ROUTER_LOSS:
        yield f"the balancing loss's weight of {weight:g} is large for Megatron, which adds that loss in every layer"


def limits(model: Model, framework: Framework) -> Iterator[str]:
    """Why Megatron's flags cannot build these numerics."""
    numerics = model.numerics
    reasons = [*_unbuilt(model), *_activation_limits(model), *_rotary_limits(model), *_router_limits(model)]
    if framework.name == "megatron" and framework.is_before("0.20"):
        reasons += [f"{reason} in {framework.version}" for reason in _limits_of_0_19(model)]
    for key, what in (("attention_scale", "attention"), ("embedding_scale", "the embeddings")):
        if getattr(numerics, key):
            reasons.append(f"{key}: no flag scales {what}")
    if numerics.logit_softcap:
        reasons.append("logit_softcap: no flag caps the logits")
    yield from (f"model.numerics.{reason}" for reason in reasons)


def _unbuilt(model: Model) -> Iterator[str]:
    if model.numerics.unexpressed:
        yield f"unexpressed: no flag builds {', '.join(model.numerics.unexpressed)}"


def _activation_limits(model: Model) -> Iterator[str]:
    numerics = model.numerics
    # Its GELU is the tanh form where it is fused with a bias, and the exact one elsewhere.
    built = ("silu", "quick_gelu") if model.gated_mlp else ("gelu", "gelu_tanh", "squared_relu")
    if numerics.activation not in (None, *built):
        yield f"activation: no flag builds {'a gated' if model.gated_mlp else 'a plain'} MLP with {numerics.activation}"
    if numerics.activation == "quick_gelu":
        return
    if numerics.gate_offset:
        yield "gate_offset: it goes only with quick_gelu"
    if numerics.activation_limit and not (model.gated_mlp and model.moe):
        yield "activation_limit: it goes only with quick_gelu, or with gated experts"


def _rotary_limits(model: Model) -> Iterator[str]:
    numerics, scaling = model.numerics, model.numerics.rotary_scaling
    if position_type(model) in ("learned_absolute", "none"):
        return
    if numerics.rotary_base and numerics.rotary_base % 1:
        yield "rotary_base: its flag takes a whole number"
    if numerics.window_rotary_base:
        yield "window_rotary_base: one base serves all layers"
    if numerics.no_rotary_period and model.layers % numerics.no_rotary_period:
        yield "no_rotary_period: it must divide the layers"
    if scaling is None:
        return
    if model.mla and scaling.kind != "yarn":
        yield "rotary_scaling: latent attention has only yarn"
    if scaling.kind == "linear" and scaling.factor % 1:
        yield "rotary_scaling: a linear factor must be a whole number"
    if scaling.kind != "linear" and is_hybrid(model) and not model.mla:
        yield "rotary_scaling: a hybrid model has only linear scaling"
    if position_type(model) == "yarn" and model.mtp_layers:
        yield "rotary_scaling: yarn excludes MTP, except under latent attention"
    fixed = _FIXED_LLAMA3 if scaling.kind == "llama3" else {}
    if model.mla:
        fixed = _FIXED_LATENT_YARN
    for key, value in fixed.items():
        if getattr(scaling, key) != value:
            yield f"rotary_scaling.{key}: no flag changes it from {value}"


def _router_limits(model: Model) -> Iterator[str]:
    moe, numerics = model.moe, model.numerics
    if not moe:
        return
    score = router_score(model)
    if moe.balancing == "bias" and score != "sigmoid":
        yield "router_score: a router with a bias must use the sigmoid"
    if moe.top_k == 1 and numerics.router_normalized and score != "sigmoid":
        yield "router_normalized: a single expert's weight is never normalized"
    if moe.top_k > 1 and score == "sigmoid" and numerics.router_normalized is False:
        yield "router_normalized: sigmoid scores are always normalized"


def _limits_of_0_19(model: Model) -> Iterator[str]:
    numerics, scaling = model.numerics, model.numerics.rotary_scaling
    if numerics.attention_softcap:
        yield "attention_softcap: there is no such flag"
    if scaling and scaling.kind == "llama3" and scaling.factor != _LLAMA3_FACTOR_OF_0_19:
        yield f"rotary_scaling.factor: the flag is ignored and the factor stays {_LLAMA3_FACTOR_OF_0_19}"
    if scaling and model.mla and scaling.original_positions != _LATENT_POSITIONS:
        yield f"rotary_scaling.original_positions: no flag changes it from {_LATENT_POSITIONS}"
