"""Settings that change what is trained but not what it costs. A plan does not hold them, so every export says so."""

from collections.abc import Container

from simulator.spec import Model


def _settings(model: Model) -> dict[str, tuple[str, str]]:
    """By Megatron's flag: what it sets, and its default."""
    settings = {} if model.learned_positions else {"--rotary-base": ("the rotary base", "10000")}
    settings["--norm-epsilon"] = "the norm's epsilon", "1e-5"
    if model.moe:
        settings["--moe-router-score-function"] = "the router's score function", "softmax"
        settings["--moe-aux-loss-coeff"] = "the balancing loss", "0"
    if model.dropout:
        settings["--hidden-dropout"] = "the dropout rate", "0.1"
        settings["--attention-dropout"] = "the attention's dropout rate", "0.1"
    return settings


def _others(model: Model) -> str:
    """Those that only some models set, or that take several flags."""
    kinds = {
        "rotary scaling": not model.learned_positions,
        "the router's bias, groups and scaling": model.moe,
        "the weight of the MTP loss": model.mtp_layers,
        f"an activation other than {'SwiGLU' if model.gated_mlp else 'GELU'}": True,
    }
    return "; ".join([*(kind for kind, applies in kinds.items() if applies), "the initialisation"])


def missing_flags(model: Model, given: Container[str] = ()) -> str:
    missing = ((flag, *setting) for flag, setting in _settings(model).items() if flag not in given)
    return "; ".join(f"{kind} ({flag}, by default {default})" for flag, kind, default in missing)


def flags_note(model: Model) -> str:
    """For formats whose flags build the model."""
    return (
        "a plan holds only what decides cost, so add the rest of your model, or Megatron's defaults are trained: "
        f"{missing_flags(model)}; {_others(model)}. Add the data, tokenizer, optimizer and learning rate too"
    )


def source_note(model: Model, source: str) -> str:
    """For formats that name a model, or leave it to the user's code."""
    frozen = ["the language model"] * model.frozen + [encoder.name for encoder in model.encoders if encoder.frozen]
    sizes = f"{model.layers} layers of width {model.hidden}, a vocabulary of {model.vocab}"
    sizes += f", and frozen: {', '.join(frozen)}" if frozen else ""
    kinds = "; ".join(kind for kind, _ in _settings(model).values())
    return (
        f"the model comes from {source}. Check that it is the plan's: {sizes}. A plan holds only what decides cost, "
        f"so the rest is yours to set: {kinds}; {_others(model)}; the data, tokenizer, optimizer and learning rate"
    )
