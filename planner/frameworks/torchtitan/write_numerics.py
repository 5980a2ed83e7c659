"""A model's numerics for torchtitan: edits to a 0.4.0 flavor's config, and what no edit can change."""

from collections.abc import Iterator
from typing import Any

from planner.frameworks.torchtitan.flavors import Flavor
from simulator.spec import Model
from simulator.spec.numerics import Numerics, RotaryScaling

# Each edit is Python source, for one attribute of a config.
Edits = dict[str, str]

# The scalings that each family builds. Only two of them apply YaRN's factor on the attention scores.
_SCALINGS = {"llama3": "llama3", "deepseek_v3": "yarn", "gpt_oss": "yarn"}
_FIXED_KEYS = (
    *("activation", "activation_limit", "gate_offset", "rotary_share", "window_rotary_base", "no_rotary_period"),
    *("zero_centered_norm", "attention_scale", "attention_softcap", "logit_softcap", "embedding_scale"),
    *("router_z_loss_weight", "unexpressed"),
)
_EDITED_KEYS = ("rotary_base", "rotary_scaling", "norm_epsilon", "router_score", "router_normalized", "router_scale")
_USUAL_BIAS_RATE = 1e-3


def edits(model: Model, flavor: Flavor | None) -> str:
    """Statements for the recipe's body, which put the numerics that the plan knows in place of the flavor's."""
    numerics = model.numerics
    by_class = {
        "RoPE": _rotary(numerics),
        "RMSNorm": {"eps": repr(numerics.norm_epsilon)} if numerics.norm_epsilon else {},
    }
    if model.mla and numerics.rotary_scaling:
        by_class["DeepSeekMLAAttention"] = {"mscale": repr(numerics.rotary_scaling.mscale_all_dim)}
    if moe := model.moe:
        by_class["TokenChoiceTopKRouter"] = _router(numerics)
        if moe.groups or (numerics.router_score and flavor and flavor.family == "deepseek_v3"):
            by_class["DeepSeekV3Router"] = {
                "num_expert_groups": repr(moe.groups),
                "num_limited_groups": repr(moe.top_groups),
            }
        if moe.balancing == "bias":
            by_class["MoE"] = {"load_balance_coeff": repr(numerics.router_bias_rate or _USUAL_BIAS_RATE)}
        elif numerics.router_loss_weight:
            by_class["MoE"] = {"load_balance_coeff": "None"}
        if numerics.router_loss_weight is not None:
            by_class["AuxLoss"] = {"coeff": repr(numerics.router_loss_weight)}
    lines = []
    for name, values in by_class.items():
        if values:
            lines.append(f"    for _, config, _, _ in model.traverse({name}.Config):\n")
            lines += [f"        config.{attribute} = {value}\n" for attribute, value in values.items()]
    return "".join(lines)


def _rotary(numerics: Numerics) -> Edits:
    values: dict[str, Any] = {}
    if numerics.rotary_base:
        values = {"theta": numerics.rotary_base, "scaling": "none"}
    if numerics.rotary_scaling:
        values |= _scaling(numerics.rotary_scaling)
    return {name: repr(value).replace("'", '"') for name, value in values.items()}


def _scaling(scaling: RotaryScaling) -> dict[str, Any]:
    if scaling.kind == "llama3":
        return {
            "scaling": "llama",
            "scaling_factor": scaling.factor,
            "low_freq_factor": scaling.low_frequency_factor,
            "high_freq_factor": scaling.high_frequency_factor,
            "original_max_position_embeddings": scaling.original_positions,
        }
    if scaling.kind == "yarn":
        return {
            "scaling": "yarn",
            "rope_factor": scaling.factor,
            "beta_fast": scaling.beta_fast,
            "beta_slow": scaling.beta_slow,
            "original_seq_len": scaling.original_positions,
            "truncate": scaling.truncate,
        }
    return {}  # it has no linear scaling, which is then up to the user's own model


def _router(numerics: Numerics) -> Edits:
    values = {}
    if numerics.router_score:
        values["score_func"] = f"{numerics.router_score.title()}.Config()"
    if numerics.router_score or numerics.router_scale:
        values["route_scale"] = repr(numerics.router_scale or 1.0)
    if numerics.router_normalized is not None:
        values["route_norm"] = repr(numerics.router_normalized)
    return values


def limits(model: Model, flavor: Flavor) -> Iterator[str]:
    """What the stock flavor's code fixes, in either release."""
    for key in _differences(model.numerics, flavor, _FIXED_KEYS):
        yield f"model.numerics.{key}: its {flavor.family} models cannot change it"
    scaling = model.numerics.rotary_scaling
    if scaling and scaling.kind != _SCALINGS.get(flavor.family):
        yield f"model.numerics.rotary_scaling: its {flavor.family} models have no {scaling.kind} scaling"
    elif scaling and model.mla and scaling.mscale != scaling.mscale_all_dim:
        yield "model.numerics.rotary_scaling: its yarn needs mscale to equal mscale_all_dim"


def toml_notes(model: Model, flavor: Flavor) -> Iterator[str]:
    """A TOML config can only name a flavor."""
    stock = Numerics.parse(flavor.model()["numerics"])
    changes = [
        f"{key} {_words(getattr(stock, key))} for {_words(getattr(model.numerics, key))}"
        for key in _differences(model.numerics, flavor, _EDITED_KEYS)
    ]
    if model.moe and model.moe.balancing != "bias":
        changes.append("a router bias for the balancing loss")
    if changes:
        yield f"no key of a TOML config sets the numerics, so edit the flavor, which trains {'; '.join(changes)}"


def _differences(numerics: Numerics, flavor: Flavor, keys: tuple[str, ...]) -> list[str]:
    """The keys that the plan knows, and that the flavor has otherwise."""
    stock = Numerics.parse(flavor.model()["numerics"])
    # The keys that are known to be off once another key is stated.
    known_with = {"rotary_scaling": "rotary_base", "router_scale": "router_score"}
    known = [key for key in keys if getattr(numerics, key) is not None or getattr(numerics, known_with.get(key, key))]
    return [key for key in known if _effect(numerics, key) != _effect(stock, key)]


def _effect(numerics: Numerics, key: str) -> Any:
    """A value, in one form for all the ways to say that it does nothing."""
    value = getattr(numerics, key)
    if key in ("rotary_share", "router_scale", "embedding_scale"):
        return 1 if value is None else value
    return value or None


def _words(value: Any) -> str:
    if isinstance(value, RotaryScaling):
        return ", ".join(f"{key}={own}" for key, own in value.model_dump(exclude_defaults=True).items()).join("()")
    return str(value).lower()
