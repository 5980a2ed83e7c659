"""Refuses by name the formats that the planner can tell but does not read. They are in configs/unread_formats.yaml.

A refusal has two lines: what the input is, and the flags that state the same job, with the input's own values.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import yaml

from planner import catalog
from simulator.errors import InputError

STATE_IT_WITH_FLAGS = (
    "state the job with flags instead, as in: planner estimate MODEL --gpus N --seq-len N --global-batch N "
    "--micro-batch N --tp N --pp N"
)
FEWEST_TO_REFUSE = 3  # unknown settings, for a file to count as another tool's; fewer may be typos
_NEEDED_FLAGS = ("gpus", "seq-len", "global-batch")
_PLAIN_VALUE = re.compile(r"[\w./-]{1,100}")


@cache
def _formats() -> dict[str, dict[str, Any]]:
    return dict(yaml.load((catalog.ROOT / "unread_formats.yaml").read_bytes(), yaml.CSafeLoader))


def refuse_known_file(data: Any) -> None:
    """Raise an InputError if this YAML, JSON or TOML is in a format that is known and not read."""
    if not isinstance(data, Mapping):
        return
    from planner.inputs.settings import leaves  # our own files never get here

    settings = _normalised(dict(leaves(data)))
    for name, entry in _formats().items():
        if _has_its_keys(entry, settings):
            refuse(name, settings)


def refuse_known_command(words: Sequence[str]) -> None:
    """Raise an InputError if this command starts a program that is known and not read."""
    for name, entry in _formats().items():
        starts_it = "command" in entry and re.search(entry["command"], " ".join(words))
        if starts_it:
            refuse(name, _normalised(_settings_of(words)))


def refuse(name: str, settings: Mapping[str, Any]) -> NoReturn:
    """`name` is an entry of the table, and `settings` holds the input's values by their dotted names."""
    entry = _formats()[name]
    found = {}
    for flag, keys in entry.get("flags", {}).items():
        values = [str(settings[key]) for key in keys.split() if settings.get(key) is not None]
        if values and _PLAIN_VALUE.fullmatch(values[0]):
            found[flag] = values[0]
    words = [found.pop("model", "MODEL"), *entry.get("always", "").split()]
    for flag, value in (dict.fromkeys(_NEEDED_FLAGS, "N") | found).items():
        words += [f"--{flag}", value]
    raise InputError(
        f"this is {name}'s {entry.get('what', 'config')}, which the planner does not read\n"
        f"{entry.get('instead', 'state the job with flags instead')}: planner estimate {shlex.join(words)}"
    )


def _has_its_keys(entry: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Each signature is a set of patterns, all of which some `name=value` must start with."""
    if "keys" not in entry:
        return False
    lines = "\n".join(f"{name}={value!s:.200}" for name, value in settings.items())
    return any(
        all(re.search(f"^(?:{pattern})", lines, re.M) for pattern in signature.split()) for signature in entry["keys"]
    )


def _normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in settings.items()}


def _settings_of(words: Sequence[str]) -> dict[str, str]:
    """The values of `--name value` and of `name=value`."""
    settings = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if equals:
            settings[name.lstrip("+-")] = value
        elif word.startswith("--") and not following.startswith("--"):
            settings[word[2:]] = following
    return settings
