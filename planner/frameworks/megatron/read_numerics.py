"""What the model of Megatron's arguments computes beyond its shape. Second names are those of its config and forks."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from planner.inputs.reading import Unknown
from planner.inputs.settings import Settings

Values = dict[str, Any]

DEFAULT_DROPOUT = 0.1
LATENT = ("multi_latent_attention", "multi_head_latent_attention")
ROTARY = ("rope", "rotary", "yarn", "mrope")
_LLAMA3_ORIGINAL_POSITIONS = 8192  # Megatron has no flag for it
_YARN_ORIGINAL_POSITIONS = 4096
_LOSS_SCOPES = {"aux_loss": "micro_batch", "seq_aux_loss": "sequence", "global_aux_loss": "global_batch"}
# The ends of the names that Megatron's config, NeMo and the forks give to an activation.
_ACTIVATIONS = {
    "swiglu": "silu",
    "silu": "silu",
    "quick_gelu": "quick_gelu",
    "quick_geglu": "quick_gelu",
    "openai_gelu": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "squared_relu": "squared_relu",
    "reglu": "relu",
    "relu": "relu",
    "geglu": "gelu",
}
_UNEXPRESSED_SWITCHES = {
    "apply_residual_connection_post_layernorm": "residuals that are taken after the norm",
    "qk_l2_norm": "an L2 norm on queries and keys",
    "use_mup": "maximal update parametrization",
    "moe_apply_probs_on_input": "router weights that scale the experts' inputs",
    "use_alibi_position_embeddings": "alibi positions",
}


def position_kind(args: Settings) -> str:
    if args.on("use_rotary_position_embeddings"):
        return "rope"
    kind = args.word("position_embedding_type", default="learned_absolute").rpartition(".")[2]
    if kind not in ("learned_absolute", "absolute"):
        return kind
    return "learned" if args.on("add_position_embedding", default=True) else "none"


def numerics(args: Settings, *, has_experts: bool, has_mtp: bool) -> Values:
    """A value that a script leaves open is left out, as it changes no cost."""
    rules: dict[str, Callable[[], Any]] = {
        "norm_epsilon": lambda: args.number("norm_epsilon", "layernorm_epsilon", default=1e-5) or None,
        "zero_centered_norm": lambda: _is_zero_centered(args) or None,
        "activation": lambda: _activation(args),
        "activation_limit": lambda: args.number("activation_func_clamp_value") or None,
        "gate_offset": lambda: args.number("glu_linear_offset") or None,
        "hidden_dropout": lambda: _dropout(args, "hidden_dropout"),
        "attention_dropout": lambda: _dropout(args, "attention_dropout"),
        "init_std": lambda: args.number("init_method_std", default=0.02) or None,
        "attention_scale": lambda: args.number("softmax_scale") or None,
        "attention_softcap": lambda: args.number("attn_logit_softcapping") or None,
        "logit_softcap": lambda: args.number("output_logit_softcapping", "final_logit_softcapping") or None,
        "embedding_scale": lambda: _unless_one(args.number("embedding_multiplier_scale", default=1)),
        "rotary_share": lambda: _rotary_share(args),
        "rotary_base": lambda: _rotary_base(args),
        "rotary_scaling": lambda: _rotary_scaling(args),
        "rotary_interleaved": lambda: args.on("rotary_interleaved") or None,
        "no_rotary_period": lambda: args.count("no_rope_freq") if args.word("no_rope_freq").isdecimal() else None,
        "unexpressed": lambda: _unexpressed(args) or None,
    }
    if has_mtp:
        rules["mtp_loss_weight"] = lambda: args.number("mtp_loss_scaling_factor", default=0.1)
    if has_experts:
        rules |= {
            "router_score": lambda: "sigmoid" if _score(args) == "sigmoid" else "softmax",
            "router_normalized": lambda: _normalizes_top_k(args),
            "router_scale": lambda: _router_scale(args),
            "router_loss_weight": lambda: _balancing_loss(args)[1],
            "router_loss_scope": lambda: _balancing_loss(args)[0],
            "router_fp32": lambda: args.word("moe_router_dtype") == "fp32" or None,
            "router_z_loss_weight": lambda: args.number("moe_z_loss_coeff") or None,
            "router_bias_rate": lambda: _bias_rate(args),
        }
    values = {}
    for key, rule in rules.items():
        with suppress(Unknown):
            if (value := rule()) is not None:
                values[key] = value
    return values


def _unless_one(factor: float) -> float | None:
    return None if factor in (0, 1) else factor


def _is_zero_centered(args: Settings) -> bool:
    if args.on("apply_layernorm_1p", "layernorm_zero_centered_gamma", "add_rmsnorm_offset"):
        return True
    return args.word("normalization").endswith("1p")


def has_dropout(args: Settings) -> bool:
    return any(args.number(name, default=DEFAULT_DROPOUT) for name in ("hidden_dropout", "attention_dropout"))


def _dropout(args: Settings, name: str) -> float | None:
    return args.number(name, default=DEFAULT_DROPOUT) if has_dropout(args) else None


def _activation(args: Settings) -> str:
    for flag in ("swiglu", "quick_geglu", "squared_relu", "openai_gelu", "geglu"):
        if args.on(flag):
            return _ACTIVATIONS[flag]
    named = args.word("activation_func", "glu_activation").replace("-", "_").strip("<>")
    for ending, activation in _ACTIVATIONS.items():
        if named.endswith(ending):
            return activation
    # The kernel that fuses GELU with the bias is the tanh approximation.
    is_fused = args.on("bias_gelu_fusion", "bias_activation_fusion", default=True)
    return "gelu_tanh" if is_fused and args.on("add_bias_linear", default=True) else "gelu"


def _rotates(args: Settings) -> bool:
    return position_kind(args) in ROTARY or args.on(*LATENT)


def _rotary_share(args: Settings) -> float | None:
    if position_kind(args) == "learned" or args.on(*LATENT):
        return None
    if not _rotates(args):
        return 0
    share = args.number("rotary_percent", "rotary_percentage", "partial_rotary_factor", default=1)
    return None if share == 1 else share


def _rotary_base(args: Settings) -> float | None:
    return args.number("rotary_base", "rope_theta", default=10000) if _rotates(args) else None


def _rotary_scaling(args: Settings) -> Values | None:
    if not _rotates(args):
        return None
    if args.word("rope_scaling_type") == "yarn" or position_kind(args) == "yarn":
        return _yarn(args)
    if args.on(*LATENT):
        return _yarn(args) if args.word("rope_type", default="yarn") == "yarn" else None
    if args.word("rope_scaling_type") == "llama3" or args.on("use_rope_scaling", "scale_positional_embedding"):
        return {
            "kind": "llama3",
            "factor": args.number("rope_scaling_factor", "scale_factor", default=8),
            "original_positions": _llama3_original_positions(args),
            "low_frequency_factor": args.number("low_freq_factor", default=1),
            "high_frequency_factor": args.number("high_freq_factor", default=4),
        }
    factor = _unless_one(args.number("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"))
    return {"kind": "linear", "factor": factor} if factor else None


def _llama3_original_positions(args: Settings) -> int:
    if args.has("rope_scaling_type"):  # MindSpeed's form
        return args.count("original_max_position_embeddings", default=_LLAMA3_ORIGINAL_POSITIONS)
    return _LLAMA3_ORIGINAL_POSITIONS


def _yarn(args: Settings) -> Values | None:
    if args.has("rope_scaling_type"):  # MindSpeed's names
        factor = args.number("rope_scaling_factor", default=1)
    else:
        factor = args.number("yarn_rotary_scaling_factor", "rotary_scaling_factor", default=1)
    if not _unless_one(factor):
        return None
    original_positions = args.count(
        "rope_scaling_original_max_position_embeddings",
        "yarn_original_max_position_embeddings",
        "original_max_position_embeddings",
        default=_YARN_ORIGINAL_POSITIONS,
    )
    return {
        "kind": "yarn",
        "factor": factor,
        "original_positions": original_positions,
        "beta_fast": args.number("yarn_beta_fast", "rope_scaling_beta_fast", "beta_fast", default=32),
        "beta_slow": args.number("yarn_beta_slow", "rope_scaling_beta_slow", "beta_slow", default=1),
        "mscale": args.number("yarn_mscale", "rope_scaling_mscale", "mscale", default=1),
        "mscale_all_dim": args.number("yarn_mscale_all_dim", "rope_scaling_mscale_all_dim", "mscale_all_dim"),
        "truncate": args.on("yarn_correction_range_round_to_int", default=True),
    }


def _score(args: Settings) -> str:
    return args.word("moe_router_score_function", default="softmax")


def _normalizes_top_k(args: Settings) -> bool:
    """A softmax over the chosen scores alone sums to 1, and Megatron rescales sigmoids so that they do."""
    if args.has("norm_topk_prob"):
        return args.on("norm_topk_prob")
    return _score(args) != "softmax" or not args.on("moe_router_pre_softmax")


def _router_scale(args: Settings) -> float | None:
    return _unless_one(args.number("moe_router_topk_scaling_factor", "routed_scaling_factor"))


def _balancing_loss(args: Settings) -> tuple[str | None, float]:
    """Its scope, unless that is the usual one, and its weight. Of several losses, the first."""
    kind = next(iter(args.items("moe_router_load_balancing_type")), "aux_loss").lower()
    weights = Settings({"first": next(iter(args.items("moe_aux_loss_coeff")), 0)}, lambda _: "moe_aux_loss_coeff")
    weight = 0 if kind in ("none", "sinkhorn", "quantile_balancing") else weights.number("first")
    scope = "sequence" if args.on("seq_aux") else _LOSS_SCOPES.get(kind, "micro_batch")
    if not weight or scope == "micro_batch":
        return None, weight
    return scope, weight


def _bias_rate(args: Settings) -> float | None:
    if not args.on("moe_router_enable_expert_bias"):
        return None
    return args.number("moe_router_bias_update_rate", default=1e-3)


def _unexpressed(args: Settings) -> list[str]:
    found = [what for name, what in _UNEXPRESSED_SWITCHES.items() if args.on(name)]
    if position_kind(args) not in ("learned", "none", "rope", "rotary", "yarn"):
        found.append(f"{position_kind(args)[:40]} positions")
    if args.word("no_rope_freq").startswith(("[", "(")):
        found.append("a list of layers without rotary positions")
    if args.word("rope_scaling_type") not in ("", "llama3", "yarn"):
        found.append(f"{args.word('rope_scaling_type')[:40]} rotary scaling")
    if _score(args) not in ("softmax", "sigmoid"):
        found.append(f"a router that scores by {_score(args)[:40]}")
    if args.word("softmax_type") == "off-by-one":
        found.append("an off-by-one softmax")
    return found
