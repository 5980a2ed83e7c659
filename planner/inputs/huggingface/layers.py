"""Which kind each layer of a Hugging Face model is. The rules are named in configs/huggingface.yaml."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.layers.stack import mtp_kind
from simulator.spec.model import KEY_THAT_A_PART_NEEDS
from simulator.spec.record import MAX_LAYERS, suggest

Rule = Callable[[Settings, int], object]  # true for the layers that it picks

_MIXERS = {
    "full_attention": "attention",
    "indexed_attention": "attention",
    "deepseek_sparse_attention": "attention",
    "sliding_attention": "window",
    "chunked_attention": "window",
    "linear_attention": "linear",
}
_BLOCKS = {"mamba": "mamba", "linear_attention": "mamba", "attention": "attention", "full_attention": "attention"}
_BLOCKS |= {"mlp": "mlp", "moe": "moe"}
LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def _has_rope(config: Settings, index: int) -> bool:
    listed = config.raw("no_rope_layers")  # despite its name, 1 marks a layer with RoPE
    if isinstance(listed, list) and index < len(listed):
        return bool(listed[index])
    return bool((index + 1) % config.need("no_rope_layer_interval"))


def _in_period(config: Settings, index: int) -> bool:
    pattern = config.raw("sliding_window_pattern")
    if isinstance(pattern, str) and pattern.isalpha():  # local and global layers, as in LLLG
        return pattern[index % len(pattern)] == "L"
    return bool((index + 1) % config.need("sliding_window_pattern"))


_NOT_FULL: dict[str, Rule] = {
    "listed_windows": lambda config, index: False,  # only `layer_types` places any
    "windows": lambda config, index: True,
    "periodic_windows": _in_period,
    "late_windows": lambda config, index: index >= config.count_or_zero("max_window_layers"),
    "early_alternate_windows": lambda config, index: (
        index % 2 == 0 and index < config.count_or_zero("max_window_layers")
    ),
    "windows_with_rope": _has_rope,
    "windows_without_rope": lambda config, index: not _has_rope(config, index),
    "periodic_linear": lambda config, index: (index + 1) % config.need("full_attention_interval"),
}


def window(config: Settings) -> int:
    switched_off = "use_sliding_window" in config.defaults and not config.on("use_sliding_window")
    return 0 if switched_off else config.count_or_zero("sliding_window")


def layer_kinds(config: Settings, mixers: str, experts: str | None) -> list[str]:
    if mixers == "one_part_a_layer":
        config.accept("num_hidden_layers", "n_shared_experts")  # the class counts the pattern, and builds one
        if config.states("layer_types"):
            return listed_kinds(config, "layer_types", _BLOCKS)
        return listed_kinds(config, "hybrid_override_pattern", LETTERS)
    layers = config.need("num_hidden_layers", most=MAX_LAYERS)
    routed = _routed(config, experts, layers)
    return [f"{mixer}+{'moe' if i in routed else 'mlp'}" for i, mixer in enumerate(_mixers(config, mixers, layers))]


def _mixers(config: Settings, rule: str, layers: int) -> list[str]:
    other = "linear" if rule == "periodic_linear" else "window"
    if rule == "full" or (other == "window" and not window(config)):
        return ["attention"] * layers
    if config.states("layer_types"):
        return listed_kinds(config, "layer_types", _MIXERS, layers)
    return [other if _NOT_FULL[rule](config, index) else "attention" for index in range(layers)]


def _routed(config: Settings, rule: str | None, layers: int) -> set[int]:
    if rule is None or not config.count_or_zero("num_experts"):
        return set()
    if rule == "sparse_step":
        step = config.count("decoder_sparse_step", default=1)
        return set(range(step - 1, layers, step)) - set(config.counts("mlp_only_layers"))
    if rule == "interleaved":
        step = config.count("interleave_moe_layer_step", default=1)
        return set(config.counts("moe_layers") if config.states("moe_layers") else range(step - 1, layers, step))
    if rule == "between_indexes":
        step = config.count("moe_layer_interval", default=1)
        last = config.typed("moe_layer_end_index", "a whole number", -1)
        within = range(config.count_or_zero("moe_layer_start_index"), layers if last == -1 else min(layers, last + 1))
        return {index for index in within if (index + 1) % step == 0}
    if rule == "switched":
        return set(range(layers)) if config.on("enable_moe_block") else set()
    if rule == "listed" and config.states("moe_layer_freq") and not config.states("mlp_layer_types"):
        kinds = listed_kinds(config, "moe_layer_freq", {"0": "mlp", "1": "moe"}, layers)
        config.accept("first_k_dense_replace")
        return {index for index, kind in enumerate(kinds) if kind == "moe"}
    if rule in ("after_dense", "listed") and config.states("mlp_layer_types"):
        config.accept("first_k_dense_replace")
        kinds = listed_kinds(config, "mlp_layer_types", {"dense": "mlp", "sparse": "moe"}, layers)
        return {index for index, kind in enumerate(kinds) if kind == "moe"}
    dense_layers = 0 if rule == "all" else config.count_or_zero("first_k_dense_replace")
    return set(range(dense_layers, layers))


def listed_kinds(config: Settings, key: str, known: Mapping[str, str], layers: int | None = None) -> list[str]:
    """The meaning of each entry of a list with one for each layer. MTP layers may follow the model's own in it."""
    names = list(config.typed(key, "text")) if known is LETTERS else config.items(key)
    if layers is not None:
        if len(names) not in (layers, layers + config.count_or_zero("num_nextn_predict_layers")):
            raise InputError(f"{config.spell(key)} lists {len(names)} layers, but the model has {layers}")
        names = names[:layers]
    if not 0 < len(names) <= MAX_LAYERS:
        raise InputError(f"{config.spell(key)} should list 1 to {MAX_LAYERS} layers, not {len(names)}")
    for name in names:
        if name not in known:
            raise InputError(f"{config.spell(key)}: unknown layer type {name[:40]!r}; {suggest(name, known)}")
    return [known[name] for name in names]


def stated_mtp_notes(config: Settings, kinds: Sequence[str]) -> list[str]:
    """Nemotron-H lists the parts of its MTP layers, under either of two keys."""
    if not config.uses("num_nextn_predict_layers"):
        return []
    for key, known in (("mtp_layers_block_type", _BLOCKS), ("mtp_hybrid_override_pattern", LETTERS)):
        if config.uses(key):
            return mtp_notes(config.spell(key), listed_kinds(config, key, known), kinds)
    return []


def mtp_notes(setting: str, stated_parts: Sequence[str], kinds: Sequence[str]) -> list[str]:
    """A plan has no key for the parts of an MTP layer, so it warns of any that differ from the assumed ones."""
    stated = "+".join(stated_parts)
    assumed = mtp_kind(kinds)
    if not stated or stated == assumed:
        return []
    return [f"{setting} makes an MTP layer {stated[:60]}, but each of mtp_layers is priced and exported as {assumed}"]


def set_layers(model: dict[str, Any], kinds: list[str]) -> None:
    """Write the kinds in their shortest form, and drop the sections that no layer uses."""
    parts = {part for kind in kinds for part in kind.split("+")}
    needed = {KEY_THAT_A_PART_NEEDS[part] for part in parts if part in KEY_THAT_A_PART_NEEDS}
    if "compressed_attention" in model:  # all its layers also have a window
        needed.add("sliding_window")
    for key in ("moe", "sliding_window", "linear_attention", "mamba", "sparse_attention"):
        if key not in needed:
            model.pop(key, None)
    if "sliding_window" not in needed:
        model.pop("window_attention", None)
    model["layers"] = layers = len(kinds)
    mixer = "window" if "window" in parts else "attention"
    dense = kinds.count(f"{mixer}+mlp")
    if kinds != [f"{mixer}+mlp"] * dense + [f"{mixer}+moe"] * (layers - dense):
        period = next(size for size in range(1, layers + 1) if kinds[size:] == kinds[: layers - size])
        model["layer_pattern"] = kinds[:period]
    elif "moe" in parts:
        model["moe"]["dense_layers"] = dense
