"""MindSpeed-MM's `model.json`: a vision encoder, a projector and a text decoder. Absent keys are as in Megatron."""

from collections.abc import Mapping
from typing import Any

from planner.inputs.accounting import account
from planner.inputs.huggingface.layers import set_layers
from planner.inputs.huggingface.vision import FREE_SIZE_PATCHES, image_note, projector, qwen_windows
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS

Values = dict[str, Any]

# Towers that a file gives by name alone, as timm defines them.
_SO400M = {"hidden_size": 1152, "ffn_hidden_size": 4304, "num_attention_heads": 16, "patch_size": 14}
_NAMED_TOWERS = {
    "siglip_so400m_patch14_384": _SO400M,
    "siglip_so400m_patch14_224": _SO400M,
    "siglip_large_patch16_384": _SO400M | {"hidden_size": 1024, "ffn_hidden_size": 4096, "patch_size": 16},
}
_DEEPSEEK_MLA = {
    "q_lora_rank": 0,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def read(source: Source) -> Reading | None:
    if source.suffix != ".json" or not isinstance(data := source.data, Mapping):
        return None
    if not data.keys() & {"text_decoder", "image_encoder", "predictor"}:
        return None
    for key, value in data.items():
        is_sub_model = isinstance(value, Mapping) and (key.endswith("_encoder") or "model_id" in value)
        if is_sub_model and key not in ("text_decoder", "image_encoder"):
            raise InputError(f"{key}: only MindSpeed-MM's image_encoder and text_decoder are modelled")
    return _read(Settings(data), source.path.stem)


def _read(config: Settings, name: str) -> Reading:
    notes: list[str] = []
    text = config.section("text_decoder")
    model = {"name": config.typed("model_id", "text", name), **_decoder(text, notes)}
    vision = None
    if config.states("image_encoder"):
        vision = config.section("image_encoder").section("vision_encoder")
        model["encoders"] = [tower := _tower(vision)]
        if config.section("image_encoder").has("vision_projector"):
            keys = config.section("image_encoder").section("vision_projector")
            model["encoders"].append(_projector(keys, vision, tower, model["hidden"]))
        notes.append(image_note(model["encoders"]))
    values = {"framework": "mindspeed", "model": model}
    if text.on("fp16"):
        values["job"] = {"precision": "fp16"}
    if strategy := _strategy(text, vision, model, notes):
        values["strategy"] = strategy
    reading = Reading(values, notes)
    account(reading, config, "mindspeed-mm")
    return reading


def _block(keys: Settings) -> Values:
    return {
        "layers": keys.need("num_layers", most=MAX_LAYERS),
        "hidden": (hidden := keys.need("hidden_size")),
        "ffn_hidden": keys.count("ffn_hidden_size", default=4 * hidden),
        "heads": keys.need("num_attention_heads"),
        "head_dim": keys.count("kv_channels"),
        "gated_mlp": keys.on("gated_linear_unit"),
        "norm": keys.word("normalization", default="layernorm"),
        "frozen": keys.on("freeze"),
    }


def _decoder(text: Settings, notes: list[str]) -> Values:
    bias = text.on("add_bias_linear", default=not text.on("disable_bias_linear"))
    model = _block(text) | {
        "kv_heads": text.count("num_query_groups"),
        "vocab": text.need("vocab_size"),
        "tied_embeddings": not text.on("untie_embeddings_and_output_weights", default=True),
        "dropout": text.number("hidden_dropout", default=0.1) + text.number("attention_dropout", default=0.1) > 0,
        "qkv_bias": bias or text.on("add_qkv_bias"),
        "attention_out_bias": bias,
        "mlp_bias": bias,
    }
    if not text.states("untie_embeddings_and_output_weights"):
        notes.append("the file does not say whether the head is tied to the embedding; assumed that it is not")
    if text.word("position_embedding_type", default="rope") == "learned_absolute":
        model["learned_positions"] = text.need("max_position_embeddings")
    if text.states("kv_lora_rank") or any(key.startswith("mla_") for key in text.values):
        latent = text.with_defaults(_DEEPSEEK_MLA)
        model["mla"] = {key: latent.count_or_zero(key) for key in _DEEPSEEK_MLA}
        if not text.states("kv_lora_rank"):
            notes.append("the sizes of latent attention are in the launch script; assumed those of DeepSeek-VL2")
    elif text.on("qk_layernorm"):
        model["qk_norm"] = "head"
    if text.count_or_zero("num_moe_experts"):
        model["moe"] = _experts(text, model)
        dense = text.count_or_zero("first_k_dense_replace")
        period = text.count("moe_layer_freq", default=1)
        routed = [index >= dense and index % period == 0 for index in range(text.need("num_layers", most=MAX_LAYERS))]
        set_layers(model, ["attention+moe" if each else "attention+mlp" for each in routed])
    return model


def _experts(text: Settings, model: Values) -> Values:
    width = text.count("moe_intermediate_size", "moe_ffn_hidden_size", default=int(model["ffn_hidden"]))
    shared_width = text.count_or_zero("moe_shared_expert_intermediate_size")
    moe: Values = {
        "experts": text.need("num_moe_experts"),
        "top_k": text.count("moe_router_topk", default=2),
        "expert_ffn_hidden": width,
        "shared_ffn_hidden": shared_width or width * text.count_or_zero("n_shared_experts"),
        "balancing": "bias" if text.on("moe_router_enable_expert_bias") else "aux_loss",
    }
    groups = text.count_or_zero("n_group")
    top_groups = text.count_or_zero("topk_group")
    if 0 < top_groups < groups:
        moe |= {"groups": groups, "top_groups": top_groups}
    return moe


def _tower(vision: Settings) -> Values:
    vision = vision.with_defaults(_NAMED_TOWERS.get(vision.word("model_name"), {}))
    patch = vision.need("patch_size")
    values_a_pixel = vision.count("in_channels", default=3) * vision.count("temporal_patch_size", default=1)
    tower = _block(vision) | {
        "name": "vision",
        "bias": vision.on("add_bias_linear", default=True),
        "input_width": values_a_pixel * patch**2,
        "tokens": FREE_SIZE_PATCHES,
    }
    if vision.states("image_size"):
        tower["tokens"] = tower["learned_positions"] = max(1, vision.need("image_size") // patch) ** 2
    if vision.states("window_attn_size"):
        tower |= qwen_windows(vision.need("window_attn_size"), patch, vision.counts("fullatt_block_indexes"))
    return tower


def _projector(keys: Settings, vision: Settings, tower: Values, hidden: int) -> Values:
    # Neighbouring patches are joined first. Some families give that ratio as 2, others as 0.5.
    ratio = (
        keys.number("downsample_ratio")
        or vision.number("downsample_ratio")
        or vision.count("spatial_merge_size", default=1)
    )
    side = round(max(ratio, 1 / ratio))
    tokens = ceil_div(round(tower["tokens"] ** 0.5), side) ** 2
    middle = keys.count("ffn_hidden_size", default=hidden * keys.count("mlp_ratio", default=1))
    if keys.word("projector_type", default="mlp") == "linear":
        middle = 0
    values = projector(tower["hidden"] * side**2, middle, hidden, tokens, bias=keys.on("add_bias_linear", default=True))
    return values | {"gated_mlp": keys.on("gated_linear_unit"), "frozen": keys.on("freeze")}


def _stages(keys: Settings) -> tuple[list[int], int]:
    """Layers of each stage in model order, and the pipeline's ranks. Interleaving gives each chunk a list."""
    raw = keys.raw("pipeline_num_layers")
    if isinstance(raw, list) and raw and isinstance(raw[0], list):
        chunks = keys.typed("pipeline_num_layers", "lists of whole numbers")
    else:
        chunks = [keys.counts("pipeline_num_layers")]
    stages = [count for chunk in chunks for count in chunk]
    layers = keys.need("num_layers", most=MAX_LAYERS)
    if len({len(chunk) for chunk in chunks}) > 1:
        raise InputError(f"{keys.spell('pipeline_num_layers')}: its lists differ in length")
    if stages and sum(stages) != layers:
        raise InputError(f"{keys.spell('pipeline_num_layers')} adds up to {sum(stages)}, but num_layers is {layers}")
    return stages, len(chunks[0])


def _strategy(text: Settings, vision: Settings | None, model: Values, notes: list[str]) -> Values:
    own, pp = _stages(text)
    if not own:
        return {}
    strategy: Values = {"pp": pp, "vpp": len(own) // pp, "layers_per_stage": own}
    nothing = [0] * len(own)
    tower = ahead = recomputed_ahead = nothing
    if vision:
        tower = _tower_stages(vision, len(own))
        last = max(stage for stage, count in enumerate(tower) if count)
        ahead = list(tower)
        ahead[last] += len(model["encoders"]) - 1  # the projector follows the tower
        strategy["encoder_layers_per_stage"] = ahead
        recomputed_ahead = _recomputed(vision, tower)
    recomputed = _recomputed(text, own)
    # A stage recomputes its leading layers, and the sub-models lead. To reach a text layer it takes all of theirs.
    counts = [ahead[at] + count if count else recomputed_ahead[at] for at, count in enumerate(recomputed)]
    if any(counts):
        strategy["recompute_layers"] = "all" if recomputed == own and all(own) else counts
    elif text.word("recompute_granularity") == "selective":
        strategy["recompute_modules"] = ["core_attn"]
    takes_too_many = any(count and recomputed_ahead[at] < tower[at] for at, count in enumerate(recomputed))
    if takes_too_many and vision and not vision.on("freeze"):
        notes.append(
            "the file recomputes text layers but not the vision layers ahead of them on a stage; the estimate "
            "recomputes both, so it understates that stage's memory"
        )
    return strategy


def _tower_stages(vision: Settings, stages: int) -> list[int]:
    """By default the first stage holds the whole tower."""
    listed, _ = _stages(vision)
    if not listed:
        return [vision.need("num_layers", most=MAX_LAYERS)] + [0] * (stages - 1)
    if len(listed) != stages:
        raise InputError(
            f"pipeline_num_layers lists {len(listed)} stages for the vision encoder, {stages} for the text"
        )
    return listed


def _recomputed(keys: Settings, stages: list[int]) -> list[int]:
    if keys.word("recompute_granularity") != "full":
        return [0] * len(stages)
    block = keys.word("recompute_method", default="uniform") == "block"
    return [min(count, keys.need("recompute_num_layers")) if block else count for count in stages]
