"""The language model of a Hugging Face config, by the table in configs/huggingface.yaml."""

from functools import cache
from typing import Any

import yaml

from planner import catalog
from planner.inputs.huggingface.layers import layer_kinds, set_layers, stated_mtp_notes, window
from planner.inputs.huggingface.numerics import numerics, routing_groups
from planner.inputs.huggingface.special import SPECIAL
from planner.inputs.huggingface.unused import unused_notes
from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec import Model

Values = dict[str, Any]

SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_NULL_IS_A_VALUE = ("num_key_value_heads", "head_dim", "sliding_window", "q_lora_rank", "n_shared_experts")
_DROPOUTS = ("attention_dropout", "attn_pdrop", "resid_pdrop", "residual_dropout", "hidden_dropout", "dropout")
_NOT_MODELLED = {"add_cross_attention": "cross-attention without its encoder"}


@cache
def families() -> dict[str, Values]:
    """Each entry of the table, with what it inherits."""
    table = yaml.load((catalog.ROOT / "huggingface.yaml").read_bytes(), yaml.CSafeLoader)
    resolved: dict[str, Values] = {}
    for name, entry in table.items():
        parent = resolved[entry["like"]] if "like" in entry else {}
        merged = {key: parent.get(key, {}) | entry.get(key, {}) for key in ("defaults", "names", "traits", "numerics")}
        resolved[name] = {"ignores": [], "mixers": "full", "experts": None} | parent | entry | merged
    return resolved


def text_model(model_type: str, given: Settings, notes: list[str]) -> Values:
    family = families()[model_type]
    defaults = {key: value for key, value in zip(SHAPE, family["shape"], strict=True) if value} | family["defaults"]
    for key in _NULL_IS_A_VALUE:
        if given.values.get(family["names"].get(key, key), 0) is None:
            defaults.pop(key, None)
    names = {key: f"{own} {key}" for key, own in family["names"].items()}
    config = given.with_values(dict.fromkeys(family["ignores"])).renamed(names).with_defaults(defaults)
    for key, what in _NOT_MODELLED.items():
        if config.raw(key):
            raise InputError(f"{config.spell(key)}: the planner does not model {what}")
    model = _shape(config)
    for key, trait in family["traits"].items():
        section, _, name = key.rpartition(".")
        if (value := _trait(config, name, trait)) is not None:
            (model.setdefault(section, {}) if section else model)[name] = value
    kinds = layer_kinds(config, family["mixers"], family["experts"])
    if any(kind.endswith("moe") for kind in kinds):
        model["moe"] = _experts(config, model.get("moe", {}))
    if model_type in SPECIAL:
        kinds = SPECIAL[model_type](config, model, kinds)
    set_layers(model, kinds)
    model["numerics"] = numerics(config, family["numerics"], model)
    notes += _notes(config, model, model_type)
    notes += stated_mtp_notes(config, kinds)
    notes += unused_notes(config, has_mtp="mtp_layers" in model)
    return model


def _shape(config: Settings) -> Values:
    hidden = config.need("hidden_size")
    model: Values = {
        "hidden": hidden,
        "ffn_hidden": config.count("intermediate_size", default=4 * hidden),
        "heads": config.need("num_attention_heads"),
        "kv_heads": config.count("num_key_value_heads"),
        "head_dim": config.count("head_dim"),
        "vocab": config.need("vocab_size"),
        "tied_embeddings": config.on("tie_word_embeddings"),
        "dropout": any(config.number(key) for key in (*_DROPOUTS, "dropout_rate")),
        "sliding_window": window(config),
    }
    if not config.raw("kv_lora_rank"):  # transformers rounds down where the heads do not divide the width
        model["head_dim"] = model["head_dim"] or max(1, hidden // model["heads"])
    return {key: value for key, value in model.items() if value}


def _trait(config: Settings, name: str, trait: Any) -> Any:
    if isinstance(trait, list):  # a value that applies if a switch is on
        return trait[1] if config.on(trait[0][1:]) else None
    if not str(trait).startswith("$"):
        return trait
    is_switch = name in Model.model_fields and Model.model_fields[name].annotation is bool
    if trait.endswith("?"):  # a size that may be absent
        return config.count(trait[1:-1])
    return config.on(trait[1:]) if is_switch else config.count_or_zero(trait[1:])


def _experts(config: Settings, traits: Values) -> Values:
    width = traits.get("expert_ffn_hidden") or config.need("moe_intermediate_size")
    shared = config.count_or_zero("n_shared_experts") if "n_shared_experts" in config.defaults else 0
    sizes = {"experts": config.need("num_experts"), "top_k": config.need("num_experts_per_tok")}
    return sizes | {"expert_ffn_hidden": width, "shared_ffn_hidden": shared * width} | routing_groups(config) | traits


def _notes(config: Settings, model: Values, model_type: str) -> list[str]:
    absent = [key for key in SHAPE[:4] if key in config.defaults and not config.states(key)]
    absent = [config.spell(key) for key in absent if key != "num_hidden_layers" or "mamba" not in model]
    is_nested = config.spell("model_type") != "model_type"  # there, defaults are left out as a rule
    has_frequency = config.raw("moe_layer_freq") not in (None, 1, "1")
    ignores_frequency = has_frequency and families()[model_type]["experts"] != "listed"
    notes = {
        f"the config leaves out {', '.join(absent)}; took the defaults of {model_type}": absent and not is_nested,
        "moe_layer_freq is ignored, as transformers ignores it": ignores_frequency,
        "sparse attention is priced as dense, with an indexer in every layer": "index_heads" in model.get("mla", ()),
        "chunked attention is priced as a sliding window": model_type == "llama4_text" and "sliding_window" in model,
    }
    return [note for note, applies in notes.items() if applies]
