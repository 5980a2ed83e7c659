"""A Hugging Face `config.json`."""

import difflib
from collections.abc import Mapping
from typing import Any

from planner.inputs.huggingface.quantised import stored_type
from planner.inputs.huggingface.text import families, text_model
from planner.inputs.huggingface.vision import WRAPPERS, image_note
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError

# Vision-language types of which only the language model is read. Its keys may stand at the top level.
LANGUAGE_MODEL_OF = {"step3p7": "step3p5", "minimax_m3": "minimax_m3_vl_text", "minimax_m3_vl": "minimax_m3_vl_text"}


def read(source: Source) -> Reading | None:
    if source.suffix != ".json" or not isinstance(data := source.data, Mapping):
        return None
    # SimuMax's model files have a model_type too.
    if not data.keys() & {"model_type", "architectures", "num_hidden_layers"} or data.keys() & {
        "layer_num",
        "head_num",
    }:
        return None
    path = source.path.absolute()
    return read_config(data, path.parent.name if path.stem == "config" else path.stem)


def model_types() -> list[str]:
    return sorted([*families(), *WRAPPERS, *LANGUAGE_MODEL_OF])


def read_config(config: Any, name: str) -> Reading:
    notes: list[str] = []
    model = {"name": name or "model", **model_values(config, notes)}
    if "traced" in model:  # no other framework runs that code
        return Reading({"framework": "transformers", "model": model}, notes, quantisation=stored_type(config))
    return Reading({"model": model}, notes, quantisation=stored_type(config))


def model_values(config: Mapping[str, Any], notes: list[str] | None = None) -> dict[str, Any]:
    """Our model keys, without a name. What the user should know is added to `notes`."""
    try:
        return _model(Settings(config), [] if notes is None else notes)
    except Unknown as why:  # no other input can supply a part of a model's config
        raise InputError(str(why)) from None


def _model(keys: Settings, notes: list[str]) -> dict[str, Any]:
    model_type = keys.typed("model_type", "text").lower()
    if model_type not in model_types():
        return _traced(keys, model_type, notes)
    if model_type in LANGUAGE_MODEL_OF:
        if keys.states("vision_config"):
            notes.append("the vision tower is left out; add it under model.encoders")
        text = keys.section("text_config") if keys.states("text_config") else keys
        return text_model(LANGUAGE_MODEL_OF[model_type], text, notes)
    if model_type not in WRAPPERS:
        return text_model(model_type, keys, notes)
    wrapper = WRAPPERS[model_type]
    if not wrapper.flat and not keys.states("text_config"):
        raise InputError(f"text_config is missing; a {model_type} config describes its language model there")
    text = keys.section("text_config") if keys.states("text_config") else keys
    text_type = text.word("model_type", default=model_type)
    if text_type == model_type:
        text_type = wrapper.text_type
    if text_type not in families():
        return _traced(text, text_type, notes)
    tied = text.raw("tie_word_embeddings") if text.states("tie_word_embeddings") else keys.raw("tie_word_embeddings")
    model = text_model(text_type, text.with_values({"tie_word_embeddings": tied}), notes)
    if encoders := wrapper.encoders(keys, model["hidden"]):
        model["encoders"] = encoders
        notes.append(image_note(encoders))
    if keys.states("audio_config"):
        notes.append("the audio encoder is left out; add it under model.encoders")
    return model


def _traced(keys: Settings, model_type: str, notes: list[str]) -> dict[str, Any]:
    from planner.inputs.huggingface import unknown

    if not unknown.can_trace():
        raise _unknown_type(keys, model_type, "with the extra `verify`, any model that transformers builds is traced")
    try:
        model = unknown.traced_model(keys.values)
    except InputError as why:
        raise _unknown_type(keys, model_type, str(why)) from None
    notes.append(f"{model_type} has no entry here, so its language model was traced from transformers' own code")
    return model


def _unknown_type(keys: Settings, model_type: str, remark: str) -> InputError:
    near = difflib.get_close_matches(model_type, model_types())
    hint = f" (the nearest known: {', '.join(near)})" if near else ""
    return InputError(
        f"unknown {keys.spell('model_type')} {model_type[:60]!r}{hint}; {remark}. You can write the model's shape in "
        "the planner's own keys, and `planner presets` lists the types that it reads"
    )
