"""What a command reader is given: one command that a launch script would start."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError

CONFIG_NAME = re.compile(r"(?:^|=)([^=]+\.(?:toml|ya?ml|json))$")


@dataclass(frozen=True)
class Command:
    """A value that only running the script would give, or on which its branches disagree, is an `Unknown`.

    Flags are keyed by their names with underscores. A value is True for a bare flag, a text, or a list of texts.
    """

    script: Source
    words: tuple[str, ...]  # the whole line, launcher included; an unknown part is shown as written, such as $1
    arguments: Mapping[str, Any]  # the program's flags, and `world_size` and `nproc_per_node` where they are stated
    overrides: Mapping[str, Any]  # the program's `key=value` words, as Hydra and LLaMA-Factory take them
    launcher: Mapping[str, Any]  # the options ahead of the program: those of torchrun, srun or accelerate launch
    environment: Mapping[str, Any]  # what the script exports, or sets ahead of the command
    config_names: Sequence[str] | Unknown  # every YAML, JSON or TOML file that the line names
    config: Callable[[str], Source | None]  # a file by such a name, if the script writes it or it lies beside it
    with_environment: "Callable[[Mapping[str, str]], Command]"  # the same command, when the caller sets these too

    def configs(self) -> list[Source]:
        """The config files that the line names and that are at hand. It is an error if none of them is."""
        if isinstance(self.config_names, Unknown):
            raise InputError(f"the script's config file {self.config_names}; give that file instead")
        sources = [source for name in self.config_names if (source := self.config(name))]
        if self.config_names and not sources:
            raise InputError(f"the script names {self.config_names[0]}, which was not found; put it beside the script")
        return sources

    def cluster(self) -> Reading:
        """The number of GPUs, as far as the launcher's options and Slurm's directives state it."""
        launch = Settings(self.arguments, lambda _: "the launcher's process count")
        reading = Reading({})
        reading.fill(
            "cluster",
            gpus=lambda: launch.count("world_size"),
            gpus_per_node=lambda: launch.count("nproc_per_node"),
        )
        return reading


@dataclass(frozen=True)
class CommandReader:
    """Listed under `command_readers` in the registry. The first one that claims any command reads the script."""

    claims: Callable[[Sequence[str]], bool]  # given a line's words; true only for a line that trains
    read: Callable[[Command], Reading]  # may raise InputError, to refuse a framework by name
    only_last: bool = False  # of several claimed lines, read the last, and not what they all share
