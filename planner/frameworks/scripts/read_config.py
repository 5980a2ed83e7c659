"""A command that names a launcher's config file, and may lay dotted overrides over it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planner.frameworks.deepspeed import read_config as deepspeed
from planner.frameworks.scripts.command import CONFIG_NAME, Command, CommandReader
from planner.inputs.formats import config_readers, first_reading
from planner.inputs.merging import amended, merge
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings
from simulator.errors import InputError

MAX_KEY_DEPTH = 16
_PROGRAM = re.compile(r"(\.py|\.sh|torchrun|msrun|deepspeed|accelerate|-cli)$")
_DOTTED_OVERRIDE = re.compile(r"[+]{0,2}\w+(\.\w+)+=")


def _names_a_config(words: Sequence[str]) -> bool:
    configured = any(CONFIG_NAME.search(word) or _DOTTED_OVERRIDE.match(word) for word in words)
    return configured and any(_PROGRAM.search(word) for word in words)


def overlaid(source: Source, command: Command) -> Source:
    """A config with the command's `--a.b value` and `a.b=value` laid over it."""
    for name, value in {**command.arguments, **command.overrides}.items():
        if "." in name:
            source.data = _overridden(source.data, name.split(".")[:MAX_KEY_DEPTH], value)
    return source


def read(command: Command) -> Reading:
    for source in command.configs() or [Source.of_text("overrides.json", "{}")]:
        if reading := first_reading(overlaid(source, command), config_readers()):
            extra = command.cluster()
            if reading.values.get("framework") == "deepspeed":
                extra = merge([extra, deepspeed.trainer_flags(Settings(command.arguments), source.data)])
            return amended(reading, replace(extra, unknown={}))
    line = " ".join(command.words)
    raise InputError(f"the script's command has neither Megatron's flags nor a known config: {line[:80]}")


def _overridden(data: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    section = dict(data) if isinstance(data, Mapping) else {}
    key, *inner = path
    if not inner and value is True and key.startswith("no_"):
        return section | {key.removeprefix("no_"): False}
    return section | {key: _overridden(section.get(key), inner, value)}


READER = CommandReader(_names_a_config, read, only_last=True)
