"""How a format spells a plan, for editing a file that is in that format.

A dialect gives the settings of any run. The file's own run and the plan's are both spelt out, and only the settings
in which they differ are touched. So a file keeps whatever it says in other words, or leaves to a default.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from planner.frameworks.writing.target import Run
from planner.inputs.reading import Unknown
from simulator.errors import InputError

# The keys of a plan that settings are grouped by.
STAGES = "strategy.pp strategy.vpp strategy.schedule strategy.layers_per_stage"
RECOMPUTE = "strategy.recompute_layers strategy.recompute_modules"
SHARDING = "strategy.zero strategy.zero_group"
ALWAYS = "always"


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT  # a setting that must not be there. In a config, None is a setting whose value is null
# By "--flag" or "$VARIABLE" for a command, and by "dotted.key" for a config. A flag's value is as in `Flags`.
Values = dict[str, Any]


@dataclass(frozen=True)
class Written:
    """What a command or a config says now."""

    framework: str  # as its reader tells
    values: Mapping[str, Any]  # a config's data, or a command's arguments
    suffix: str = ""  # of a config's name
    launcher: Mapping[str, Any] = field(default_factory=dict)  # in a script, the options ahead of the program

    def get(self, name: str) -> Any:
        if name.startswith("--"):
            return self.values.get(name.removeprefix("--").replace("-", "_"), ABSENT)
        value: Any = self.values
        for step in name.split("."):
            value = value.get(step, ABSENT) if isinstance(value, Mapping) else ABSENT
        return value

    def has(self, *names: str) -> bool:
        return any(self.get(name) not in (ABSENT, None) for name in names)


@dataclass(frozen=True)
class Dialect:
    """Listed under `flag_dialects` or `config_dialects` in the registry. The first that recognises a file edits it."""

    recognises: Callable[[Written], bool]
    settings: Callable[[Run, Written], Values]  # in the spelling that this file uses; never the model's shape
    format: str | None = None  # the `--to` whose limits hold here too
    # When one of these keys of the plan changes, all these settings are rewritten: set as the plan has them, or
    # removed. That clears other spellings of the same choice. Both lists have spaces between their names.
    topics: Mapping[str, str] = field(default_factory=dict)
    only_holds: str = ""  # the keys of a plan that the format has, if it leaves others to a launch script
    frameworks: tuple[str, ...] = ()  # an edit can move a file from any of these to another
    # Given a config and its path: the key under which it names another config, and that one's path.
    named_config: Callable[[Written, Path], tuple[str, Path] | None] = lambda written, path: None

    def spelt(self, run: Run, written: Written) -> Values:
        """A file may recompute in a way that no export would write. The rest of its run can still be spelt."""
        try:
            return self.settings(run, written)
        except (InputError, ValueError):
            return self.settings(replace(run, strategy=run.strategy.replace(recompute_layers=0)), written)

    def changes(self, wanted: Run, own: Run, changed_keys: Collection[str], written: Written) -> Values:
        """The settings to write. `own` is the run that the file starts now."""
        keeps_recompute = set(RECOMPUTE.split()).isdisjoint(changed_keys)
        new = self.spelt(wanted, written) if keeps_recompute else self.settings(wanted, written)
        old = self.spelt(own, written)
        names = [name for name in new | old if _stated(name, new) != _stated(name, old)]
        names += [name for name in new if _is_open(name, new, written)]
        for keys, settings in self.topics.items():
            if keys == ALWAYS or not set(keys.split()).isdisjoint(changed_keys):
                names += settings.split()
        removed_sections = tuple(f"{name}." for name in names if _stated(name, new) is ABSENT)
        names = [name for name in names if name in new or not name.startswith(removed_sections)]
        return {name: _stated(name, new) for name in dict.fromkeys([*new, *names]) if name in names}


def _stated(name: str, values: Values) -> Any:
    value = values.get(name, ABSENT)
    is_off = value is None or value is False
    return ABSENT if is_off and name.startswith("--") else value


def _is_open(name: str, wanted: Values, written: Written) -> bool:
    """Whether the file leaves a flag's value to its caller, where the plan has one."""
    value = _stated(name, wanted)
    return isinstance(written.get(name), Unknown) and value is not ABSENT and value is not True


def flattened(config: Mapping[str, Any], prefix: str = "") -> Values:
    """A writer's nested config by dotted keys. An object, as Hydra names one with `_call_`, stays whole."""
    values: Values = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and "_call_" not in value:
            values |= flattened(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values
