"""A command that names a launcher's config file, and may lay dotted overrides over it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planner.frameworks.deepspeed import read_config as deepspeed
from planner.frameworks.scripts.command import CONFIG_NAME, Command, CommandReader
from planner.frameworks.scripts.program import OVERRIDE
from planner.inputs.accounting import listed, looks_decisive
from planner.inputs.formats import config_readers, first_reading
from planner.inputs.merging import amended, merge
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings, UnknownAfterFlag, as_flag
from simulator.errors import InputError

MAX_KEY_DEPTH = 16
_NOT_THE_CONFIGS = {"world_size", "nproc_per_node", "program", "config_path", "config_dir", "config_name", "deepspeed"}
_PROGRAM = re.compile(r"(\.py|\.sh|torchrun|msrun|deepspeed|accelerate|-cli)$")


def _names_a_config(words: Sequence[str]) -> bool:
    has_override = any("." in override["key"] for word in words if (override := OVERRIDE.fullmatch(word)))
    configured = has_override or any(CONFIG_NAME.search(word) for word in words)
    return configured and any(_PROGRAM.search(word) for word in words)


def overlaid(source: Source, command: Command) -> Source:
    """A config with the command's `--a.b value` and `a.b=value` laid over it, and its flags for top-level keys."""
    for name, value in {**command.arguments, **command.overrides}.items():
        if "." in name or _is_plain_key(source, name):
            source.data = _overridden(source.data, name.split(".")[:MAX_KEY_DEPTH], value)
    return source


def _is_plain_key(source: Source, name: str) -> bool:
    return name in source.keys_at() and not source.keys_at(name) and name not in _NOT_THE_CONFIGS


def _name_other_flags(reading: Reading, flags: Settings, source: Source) -> None:
    """The config's own reader accounts for what was laid over it. Nobody has read the rest."""
    others = []
    for name, value in flags.values.items():
        is_dealt_with = "." in name or name in _NOT_THE_CONFIGS or name in source.keys_at() or flags.was_read(name)
        if not is_dealt_with and not CONFIG_NAME.search(str(value)):
            others.append(name)
    if others:
        reading.notes.append(f"flags that are not the config's, and left out: {listed(list(map(as_flag, others)))}")
        reading.doubts += [as_flag(name) for name in others if looks_decisive(name)]


def read(command: Command) -> Reading:
    for source in command.configs() or [Source.of_text("overrides.json", "{}")]:
        if reading := first_reading(overlaid(source, command), config_readers()):
            extra = command.cluster()
            flags = Settings({**command.arguments, **command.overrides}, as_flag)
            if reading.values.get("framework") == "deepspeed":
                extra = merge([extra, deepspeed.trainer_flags(flags, source.data)])
            _name_other_flags(extra, flags, source)
            return amended(reading, replace(extra, unknown={}))
    line = " ".join(command.words)
    raise InputError(f"the script's command has neither Megatron's flags nor a known config: {line[:80]}")


def _overridden(data: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    section = dict(data) if isinstance(data, Mapping) else {}
    key, *inner = path
    # tyro's negation takes no value, so whatever follows it, such as "$@", is further flags.
    is_bare = value is True or isinstance(value, UnknownAfterFlag)
    if not inner and is_bare and key.startswith("no_") and key not in section:
        return section | {key.removeprefix("no_"): False}
    return section | {key: _overridden(section.get(key), inner, value)}


READER = CommandReader(_names_a_config, read, only_last=True)
