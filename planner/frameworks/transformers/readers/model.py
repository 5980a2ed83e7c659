"""The model that a fine-tuning config names, and the adapters that it puts on it."""

import os
import re
from collections.abc import Mapping

from planner.frameworks.transformers.names import LORA_MODULES, TARGETS_OF_MODULE, WORDS_FOR_ALL
from planner.frameworks.transformers.readers.place import Place
from planner.inputs import formats
from planner.inputs.defaults import ALL_TARGETS
from planner.inputs.huggingface import hub
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import DIFFERS, Settings
from simulator.errors import InputError


def named_model(arguments: Settings, place: Place) -> Reading:
    """It is looked for only when no other input gives one, since that may take the network."""
    arguments.accept("model_name_or_path", "freeze_vision_tower")
    if place.given is None or place.given.has("model.layers"):
        return Reading({})
    try:
        reading = _look_up(arguments.typed("model_name_or_path", "text"), place)
    except (Unknown, InputError) as why:
        return Reading({}, unknown={"model": str(why)})
    model = reading.values.get("model")
    if not isinstance(model, Mapping):
        return Reading({}, unknown={"model": f"{arguments.raw('model_name_or_path')} holds no model's shape"})
    if model.get("encoders") and arguments.on("freeze_vision_tower"):
        model = {**model, "encoders": [{**encoder, "frozen": True} for encoder in model["encoders"]]}
    return Reading(
        {"model": model}, reading.notes, reading.unknown, doubts=reading.doubts, quantisation=reading.quantisation
    )


def _look_up(name: str, place: Place) -> Reading:
    if folder := place.find(name, os.path.isdir):
        return formats.read(folder)
    # A preset needs no network, and no login where the repo is gated.
    reading = Reading({})
    fill_named_model(reading, name)
    if hub.is_repo_id(name):
        return Reading(reading.values) if reading.values else hub.read(name)
    if not reading.values:
        raise InputError(f"the folder {name} is not here")
    return reading


def read_adapters(arguments: Settings, reading: Reading) -> None:
    if not arguments.on("use_peft"):
        return
    reading.fill(
        "job",
        lora_rank=lambda: arguments.need("lora_r"),
        lora_targets=lambda: _targets(arguments, reading),
        lora_dropout=lambda: arguments.number("lora_dropout") or None,
        base_weights=lambda: _quantised_type(arguments),
    )


def _quantised_type(arguments: Settings) -> str | None:
    if arguments.on("load_in_4bit"):
        return "nf4"
    return "int8" if arguments.on("load_in_8bit") else None


def _targets(arguments: Settings, reading: Reading) -> list[str] | str:
    """The modules are a list of names, or one regular expression, whose words are taken without running it."""
    # peft's own choice for nearly every family is the queries and the values.
    modules = arguments.items("lora_target_modules") or ["q_proj", "v_proj"]
    if len(modules) == 1 and modules[0] in WORDS_FOR_ALL:
        return ALL_TARGETS
    if re.search(r"[|*\\^$]", " ".join(modules)):
        words = re.findall(r"[A-Za-z]\w*", " ".join(modules))
        names = [name for word in words for name in (word, f"{word}_proj") if name in TARGETS_OF_MODULE]
    else:
        names = [module.rpartition(".")[2] for module in modules]
    targets = {target for name in names for target in TARGETS_OF_MODULE.get(name, ())}
    if not targets:
        spelt = arguments.spell("lora_target_modules")
        reading.notes.append(f"{spelt} names no module that the planner knows, so it is read as every linear layer")
        return list(LORA_MODULES)
    if others := [name for name in names if name not in TARGETS_OF_MODULE]:
        reading.notes.append(f"not modelled: adapters on {', '.join(others):.200} ({DIFFERS})")
    return [target for target in LORA_MODULES if target in targets]
