"""The vision tower and projector of a Hugging Face vision-language config. A sequence holds one image."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

Values = dict[str, Any]

FREE_SIZE_PATCHES = 4096  # a 64 x 64 grid, for towers that take images of any size
_VIT_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size")
_VIT_DEFAULTS = {
    "clip_vision_model": (12, 768, 3072, 12, 224, 32),
    "siglip_vision_model": (12, 768, 3072, 12, 224, 16),
    "pixtral": (24, 1024, 4096, 16, 1024, 16),
    "llama4_vision_model": (34, 768, 5632, 16, 448, 14),
}


def projector(inputs: int, middle: int, outputs: int, tokens: int, *, bias: bool, name: str = "projector") -> Values:
    """A two-layer MLP, or one matmul if `middle` is 0."""
    widths = {"input_width": inputs, "ffn_hidden": middle, "hidden": outputs}
    return {"name": name, "kind": "projector", **widths, "tokens": max(1, tokens), "bias": bias}


def _tower(vision: Settings, patch: int) -> Values:
    return {
        "name": "vision",
        "layers": vision.need("num_hidden_layers", most=MAX_LAYERS),
        "hidden": vision.need("hidden_size"),
        "ffn_hidden": vision.need("intermediate_size"),
        "heads": vision.need("num_attention_heads"),
        "input_width": vision.count("num_channels", default=3) * patch**2,
    }


def _vit(config: Settings, tower_type: str, absent: tuple[int, ...] = ()) -> Values:
    """`absent` is the shape that the wrapper takes when it has no vision_config at all."""
    tower_type = config.section("vision_config").word("model_type", default=tower_type)
    if tower_type not in _VIT_DEFAULTS:
        raise InputError(f"vision_config: unknown model_type {tower_type!r}; expected {', '.join(_VIT_DEFAULTS)}")
    shape = absent if absent and not config.states("vision_config") else _VIT_DEFAULTS[tower_type]
    vision = config.section("vision_config").with_defaults(dict(zip(_VIT_KEYS, shape, strict=True)))
    patch = vision.need("patch_size")
    tower = _tower(vision, patch)
    patches = max(1, vision.need("image_size") // patch) ** 2
    if tower_type == "pixtral":  # its image_size is only a limit
        return tower | {"tokens": min(patches, FREE_SIZE_PATCHES), "gated_mlp": True, "norm": "rmsnorm"}
    tokens = patches + (tower_type != "siglip_vision_model")  # the others add a class token
    return tower | {"tokens": tokens, "learned_positions": tokens, "bias": True}


def _feature_width(config: Settings, tower: Values) -> int:
    """The outputs of several layers may be joined."""
    layers = config.raw("vision_feature_layer")
    return int(tower["hidden"]) * (len(layers) if isinstance(layers, list) else 1)


def _llava(config: Settings, hidden: int) -> list[Values]:
    tower = _vit(config, "clip_vision_model", (24, 1024, 4096, 16, 336, 14))
    bias = config.on("multimodal_projector_bias", default=True)
    return [tower, projector(_feature_width(config, tower), hidden, hidden, tower["tokens"], bias=bias)]


def _mistral3(config: Settings, hidden: int) -> list[Values]:
    tower = _vit(config, "pixtral", (24, 1024, 4096, 16, 1540, 14))
    merged = config.count("spatial_merge_size", default=2) ** 2
    tokens = tower["tokens"] // merged
    bias = config.on("multimodal_projector_bias")
    merger = projector(tower["hidden"] * merged, 0, tower["hidden"], tokens, bias=False, name="merger")
    return [tower, merger, projector(_feature_width(config, tower), hidden, hidden, tokens, bias=bias)]


def _gemma3(config: Settings, hidden: int) -> list[Values]:
    tower = _vit(config, "siglip_vision_model")
    return [tower, projector(tower["hidden"], 0, hidden, config.count("mm_tokens_per_image", default=256), bias=False)]


def _gemma4(config: Settings, hidden: int) -> list[Values]:
    if not config.states("vision_config"):
        return []
    defaults = dict(zip(_VIT_KEYS[:4], (16, 768, 3072, 12), strict=True))
    vision = config.section("vision_config").with_defaults(defaults)
    pooled_tokens = config.count("vision_soft_tokens_per_image", default=280)
    tower = _tower(vision, vision.count("patch_size", default=16))
    tower |= {
        "head_dim": vision.count("head_dim", default=64),
        "tokens": pooled_tokens * vision.count("pooling_kernel_size", default=3) ** 2,
        "learned_positions": 2 * vision.count("position_embedding_size", default=10240),  # a table for each axis
        "gated_mlp": True,
        "norm": "rmsnorm",
    }
    return [tower, projector(tower["hidden"], 0, hidden, pooled_tokens, bias=False)]


def _paligemma(config: Settings, hidden: int) -> list[Values]:
    tower = _vit(config, "siglip_vision_model", (27, 1152, 4096, 16, 224, 14))
    return [tower, projector(tower["hidden"], 0, hidden, tower["tokens"], bias=True)]


def _llama4(config: Settings, hidden: int) -> list[Values]:
    tower = _vit(config, "llama4_vision_model")
    vision = config.section("vision_config")
    tokens = int(tower["tokens"] * vision.number("pixel_shuffle_ratio", default=0.5) ** 2)
    middle = vision.count("projector_input_dim", default=4096)
    outputs = vision.count("projector_output_dim", default=4096)
    adapter = projector(tower["ffn_hidden"], middle, outputs, tokens, bias=False, name="adapter")
    return [tower, adapter, projector(vision.count("vision_output_dim", default=7680), 0, hidden, tokens, bias=False)]


def qwen_windows(window_pixels: int, patch: int, full_layers: list[int]) -> Values:
    return {"attention_span": (window_pixels // patch) ** 2, "full_attention_layers": full_layers}


def _qwen(generation: str, config: Settings, hidden: int) -> list[Values]:
    vision = config.section("vision_config").with_defaults(
        {"fullatt_block_indexes": [7, 15, 23, 31], "deepstack_visual_indexes": [8, 16, 24]}
    )
    patch = vision.count("patch_size", default=16 if generation >= "3" else 14)
    merged = vision.count("spatial_merge_size", default=2) ** 2
    tower: Values = {
        "name": "vision",
        "layers": vision.count("depth", default=27 if generation >= "3" else 32, most=MAX_LAYERS),
        "heads": vision.count("num_heads", default=16),
        "tokens": FREE_SIZE_PATCHES,
        "input_width": vision.count("in_channels", default=3)
        * vision.count("temporal_patch_size", default=2)
        * patch**2,
        "bias": True,
    }
    if generation == "2":
        width = vision.count("embed_dim", default=1280)
        tower |= {"hidden": width, "ffn_hidden": int(width * vision.number("mlp_ratio", default=4))}
    elif generation == "2.5":
        tower |= {
            "hidden": vision.count("hidden_size", default=3584),
            "ffn_hidden": vision.count("intermediate_size", default=3420),
        }
        tower |= qwen_windows(vision.count("window_size", default=112), patch, vision.counts("fullatt_block_indexes"))
        tower |= {"gated_mlp": True, "norm": "rmsnorm"}
    else:
        tower |= {
            "hidden": vision.count("hidden_size", default=1152),
            "ffn_hidden": vision.count("intermediate_size", default=4304),
        }
        tower["learned_positions"] = vision.count("num_position_embeddings", default=2304)
    width = tower["hidden"] * merged
    merger = projector(width, width, hidden, FREE_SIZE_PATCHES // merged, bias=True)
    if generation == "3":  # further mergers feed inner layers of the tower to the language model
        merger["layers"] = 1 + len(vision.counts("deepstack_visual_indexes"))
    return [tower, merger]


def _kimi(config: Settings, hidden: int) -> list[Values]:
    defaults = dict(zip(_VIT_KEYS[:4], (27, 1152, 4304, 16), strict=True))
    names = {key: f"vt_{key} {key}" for key in defaults}  # its makers' names
    vision = config.section("vision_config").renamed(names).with_defaults(defaults)
    tower = _tower(vision, vision.count("patch_size", default=14)) | {"tokens": FREE_SIZE_PATCHES, "bias": True}
    tower["learned_positions"] = vision.count("pos_emb_height", default=64) * vision.count("pos_emb_width", default=64)
    merged = math.prod(vision.counts("merge_kernel_size", least=1) or [2, 2])
    width = tower["hidden"] * merged
    return [tower, projector(width, width, hidden, FREE_SIZE_PATCHES // merged, bias=True)]


class Wrapper(NamedTuple):
    text_type: str  # where text_config names none
    encoders: Callable[[Settings, int], list[Values]]
    flat: bool = False  # older files hold the text model's keys at top level


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", _gemma3),
    "gemma4": Wrapper("gemma4_text", _gemma4),
    "kimi_k25": Wrapper("deepseek_v3", _kimi),
    "llama4": Wrapper("llama4_text", _llama4),
    "llava": Wrapper("llama", _llava),
    "mistral3": Wrapper("mistral", _mistral3),
    "paligemma": Wrapper("gemma", _paligemma),
    "qwen2_vl": Wrapper("qwen2_vl_text", partial(_qwen, "2"), flat=True),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", partial(_qwen, "2.5"), flat=True),
    "qwen3_vl": Wrapper("qwen3_vl_text", partial(_qwen, "3")),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", partial(_qwen, "3")),
    "qwen3_5": Wrapper("qwen3_5_text", partial(_qwen, "3.5")),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", partial(_qwen, "3.5")),
}


def image_note(encoders: list[Values]) -> str:
    return (
        f"assumed one image in each sequence: {encoders[0]['tokens']:,} tokens in the vision tower and "
        f"{encoders[-1]['tokens']:,} after it; to change that, edit `tokens` under model.encoders in a saved plan"
    )
