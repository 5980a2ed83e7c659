"""What an export cannot know: the numerics that the plan leaves open, and a model that comes from elsewhere."""

from collections.abc import Container
from typing import NamedTuple

from simulator.spec import Model


class Open(NamedTuple):
    """A key of the numerics that every model with that part must choose."""

    key: str
    words: str
    flag: str  # Megatron's
    default: str  # what Megatron trains without the flag


def unknown_numerics(model: Model) -> list[Open]:
    """Those that apply to this model, and that the plan does not state."""
    numerics = model.numerics
    needed = []
    if not model.learned_positions and numerics.rotary_share != 0:
        needed.append(Open("rotary_base", "the rotary base and scaling", "--rotary-base", "10000"))
    needed.append(Open("norm_epsilon", "the norm's epsilon", "--norm-epsilon", "1e-5"))
    if model.dropout:
        needed.append(Open("hidden_dropout", "the dropout rate", "--hidden-dropout", "0.1"))
        needed.append(Open("attention_dropout", "the attention's dropout rate", "--attention-dropout", "0.1"))
    if model.moe and model.moe.balancing != "bias":  # a bias implies the sigmoid
        needed.append(Open("router_score", "the router's score function", "--moe-router-score-function", "softmax"))
    if model.moe:
        needed.append(Open("router_loss_weight", "the balancing loss", "--moe-aux-loss-coeff", "0"))
    if model.mtp_layers:
        needed.append(Open("mtp_loss_weight", "the MTP loss's weight", "--mtp-loss-scaling-factor", "0.1"))
    return [setting for setting in needed if getattr(numerics, setting.key) is None]


def missing_flags(model: Model, given: Container[str] = ()) -> str:
    missing = (setting for setting in unknown_numerics(model) if setting.flag not in given)
    return "; ".join(f"{setting.words} ({setting.flag}, by default {setting.default})" for setting in missing)


def flags_notes(model: Model) -> list[str]:
    """For formats whose flags build the model. Empty if the plan holds all of it."""
    missing = [missing_flags(model)]
    if model.numerics.activation is None:
        missing.append(f"the activation (written as {'SwiGLU' if model.gated_mlp else 'GELU'})")
    if not any(missing):
        return []
    return [f"the plan lacks {'; '.join(filter(None, missing))}. Give the model's config.json, or set model.numerics"]


def source_note(model: Model, source: str) -> str:
    """For formats that name a model, or leave it to the user's code."""
    frozen = [encoder.name for encoder in model.encoders if encoder.frozen]
    if model.frozen:
        frozen.insert(0, "the language model")
    sizes = f"{model.layers} layers of width {model.hidden}, a vocabulary of {model.vocab}"
    if frozen:
        sizes += f", and frozen: {', '.join(frozen)}"
    return f"the model comes from {source}. Check that it is the plan's: {sizes}"
