"""Primus's experiment file: Megatron's arguments, as overrides of presets that lie in Primus's own tree."""

import re
from collections.abc import Mapping
from typing import Any

from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.frameworks.megatron.read_bridge import RECIPE_HABITS, note_what_a_recipe_decides
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.refusals import refuse
from planner.inputs.settings import Settings, leaves

_TRAINERS = ("pre_trainer", "post_trainer", "sft_trainer")
_VARIABLE = re.compile(r"\$\{(\w+)(?::([^{}]*))?}")  # from the environment, with a default after the colon
_PRESET_HABITS = {name: True for name in RECIPE_HABITS if name != "cross_entropy_loss_fusion"}


def read(source: Source) -> Reading | None:
    trainer = next((name for name in _TRAINERS if "framework" in source.keys_at("modules", name)), None)
    if trainer is None:
        return None
    file = Settings(_with_defaults_of_variables(source.data))
    module = file.section(f"modules.{trainer}")
    if module.peek("framework") != "megatron":
        refuse("Primus", dict(leaves(module.section("overrides").values)))
    module.accept("framework", "config", "model", "overrides.model")
    args = file.flattened("", f"modules.{trainer}.overrides")
    # The overrides are accounted for under Megatron's names, and what surrounds them under its own.
    around = {key: value for key, value in module.values.items() if key != "overrides"}
    args = Settings({**args.values, "modules": {**file.values["modules"], trainer: around}}, args.spell, args.asked)
    args = args.with_defaults(_PRESET_HABITS | {"amends_a_recipe": True})
    args = args.with_rules({"bf16": lambda: not args.on("fp16")})

    def finish(reading: Reading, args: Settings) -> None:
        preset = module.peek("model")
        fill_named_model(reading, preset.removesuffix(".yaml") if isinstance(preset, str) else None)
        note_what_a_recipe_decides(reading, args, "Primus's presets", _PRESET_HABITS)

    return from_settings(args, FrontEnd("primus", finish))


def _with_defaults_of_variables(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_defaults_of_variables(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for variable in _VARIABLE.finditer(value):
        if variable[2] is None:
            return Unknown(f"comes from ${variable[1][:60]}")
    return _VARIABLE.sub(r"\2", value)
