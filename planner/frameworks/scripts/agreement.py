"""A command's flags, overrides and environment, as far as all the ways through a script agree on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from planner.frameworks.megatron.read_flags import arguments_of
from planner.frameworks.scripts.command import CONFIG_NAME
from planner.frameworks.scripts.launch_size import launch_size, launcher_options
from planner.frameworks.scripts.program import OVERRIDE, program_index, program_name
from planner.inputs.reading import Unknown
from planner.inputs.settings import UnknownAfterFlag
from planner.inputs.shell.branches import Way
from planner.inputs.shell.interpreter import Launch
from planner.inputs.shell.values import origin, shown

MAX_QUOTED_CONDITION = 80
SEVERAL_RUNS = "differs between the script's runs"


class Varies(Unknown):
    """A value on which the script's branches, or its several launches, disagree."""


class TrainingCall(NamedTuple):
    arguments: dict[str, Any]
    overrides: dict[str, Any]
    launcher: dict[str, Any]
    environment: dict[str, Any]
    config_names: Sequence[str] | Unknown


def known(text: str) -> str | Unknown:
    cause = origin(text)
    return Unknown(f"comes from {cause}") if cause else text


def dependence_on(condition: str) -> str:
    return f"depends on `{condition[:MAX_QUOTED_CONDITION]}`"


def is_from_branches(why: str) -> bool:
    """Whether this is the reason of a value that `Varies`."""
    return "depends on `" in why or SEVERAL_RUNS in why


def parts_of(launch: Launch) -> TrainingCall:
    words = launch.chars
    start = program_index(words)
    flags = []
    overrides = {}
    for word in words[start:]:
        override = OVERRIDE.fullmatch(word)
        if override:
            overrides[override["key"]] = known(override["value"])
        if not override or "." not in override["key"]:  # without a dot, it may also be a flag's value
            flags.append(word)
    environment = {name: known(value.chars) for name, value in launch.environment.items()}
    arguments = arguments_of(flags) | launch_size(launch, environment) | {"program": program_name(words[start:])}
    return TrainingCall(
        arguments, overrides, launcher_options(words[:start]), environment, _config_names(words, arguments)
    )


def _config_names(words: list[str], arguments: dict[str, Any]) -> list[str]:
    names = [shown(found[1]) for word in words if (found := CONFIG_NAME.search(word))]
    if isinstance(stem := arguments.get("config_name"), str):  # as Hydra names a file
        folder = arguments.get("config_path")
        file = stem if CONFIG_NAME.search(stem) else f"{stem}.yaml"
        names.insert(0, f"{folder}/{file}" if isinstance(folder, str) else file)
    return list(dict.fromkeys(names))


def agreed(ways: Sequence[Way]) -> TrainingCall:
    """The values that all the launches on all the ways share. The others are unknown."""
    shared = parts_of(ways[0].launches[0])
    for way in ways:
        for index, launch in enumerate(way.launches):
            why = dependence_on(way.changed) if way.changed and not index else SEVERAL_RUNS
            own = parts_of(launch)
            _keep_shared(shared.arguments, own.arguments, why)
            _keep_shared(shared.overrides, own.overrides, why)
            _keep_shared(shared.launcher, own.launcher, why)
            _keep_shared(shared.environment, own.environment, why)
            if isinstance(shared.config_names, list) and shared.config_names != own.config_names:
                shared = shared._replace(config_names=Varies(why))
    return shared


def _keep_shared(shared: dict[str, Any], other: dict[str, Any], why: str) -> None:
    for name in [*shared, *other]:
        pair = (shared.get(name), other.get(name))
        is_on_in_both = all(value is True or isinstance(value, UnknownAfterFlag) for value in pair)
        if not is_on_in_both and not isinstance(pair[0], Varies) and repr(pair[0]) != repr(pair[1]):
            shared[name] = Varies(why)
