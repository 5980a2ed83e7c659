"""What the planner can read and write for each framework.

A record names its code as `module:attribute`, inside the framework's own folder. Nothing is imported until it is
needed, because a command's start-up would otherwise take longer than most estimates.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Support:
    """One folder of this package. A reader takes a `Source`, and returns None if it is not in its format."""

    folder: str
    text_readers: tuple[str, ...] = ()  # for files that are not YAML, JSON or TOML
    data_readers: tuple[str, ...] = ()  # for files that are
    config_readers: tuple[str, ...] = ()  # the same, and also asked about a file that a launch script names
    command_readers: tuple[str, ...] = ()  # each a `CommandReader`, for a command that a launch script starts
    formats: Mapping[str, str] = field(default_factory=dict)  # each value of `--to`, and its `Target`
    flag_dialects: tuple[str, ...] = ()  # each a `Dialect`, by which `apply` edits a command
    config_dialects: tuple[str, ...] = ()  # the same for a YAML, JSON or TOML file
    logs: tuple[str, ...] = ()  # classes that are fed a log line by line
    short_runs: tuple[str, ...] = ()  # functions that give the edits for a trial of `tune`, or None for another format

    def load(self, name: str) -> Any:
        return resolve_name(f"{__package__}.{self.folder}.{name}")


# Readers are asked in this order.
FRAMEWORKS = (
    Support(
        "transformers",
        config_readers=("readers.file:read",),
        command_readers=("readers.command:READER",),
        flag_dialects=("edit_tools:DIALECT",),
        config_dialects=("edit_launch:ACCELERATE", "edit_launch:ZERO", "edit_tools:DIALECT"),
        formats={
            "accelerate": "write_accelerate:ACCELERATE_TARGET",
            "transformers": "write_accelerate:TARGET",
            "transformers-deepspeed": "write_accelerate:DEEPSPEED_TARGET",
        },
        logs=("read_log:TrainerLog",),
        short_runs=("short_run:settings",),
    ),
    Support(
        "torchtitan",
        config_readers=("read_toml:read",),
        formats={"torchtitan": "write_recipe:TARGET", "torchtitan-toml": "write_toml:TARGET"},
        config_dialects=("edit_toml:DIALECT",),
        logs=("read_log:TorchtitanLog",),
        short_runs=("short_run:settings",),
    ),
    Support(
        "deepspeed",
        config_readers=("read_config:read",),
        formats={"deepspeed": "write_config:TARGET"},
        config_dialects=("edit_config:DIALECT",),
    ),
    Support("nanotron", config_readers=("read_config:read",), config_dialects=("edit_config:DIALECT",)),
    Support(
        "mindformers",
        config_readers=("read_graph:read", "read_pynative:read"),
        formats={"mindformers": "write_config:TARGET"},
        config_dialects=("edit_config:GRAPH", "edit_config:PYNATIVE"),
    ),
    Support(
        "mindspeed",
        data_readers=("read_multimodal:read",),
        config_readers=("read_yaml:read",),
        formats={"mindspeed": "write_flags:TARGET"},
        flag_dialects=("edit:FLAGS",),
        config_dialects=("edit:FSDP2", "edit:MULTIMODAL"),
    ),
    Support(
        "wrappers",
        config_readers=("read_flagscale:read", "read_primus:read"),
        flag_dialects=("edit:SWIFT", "edit:SLIME"),
        config_dialects=("edit:FLAGSCALE", "edit:FLAGSCALE_EXPERIMENT", "edit:PRIMUS"),
    ),
    Support(
        "megatron",
        text_readers=("read_flags:read_text",),
        data_readers=("read_flags:read_data",),
        config_readers=("read_bridge:read", "read_nemo:read"),
        formats={"megatron": "write_flags:TARGET", "megatron-bridge": "write_bridge:TARGET"},
        flag_dialects=("edit_flags:MEGATRON_DEEPSPEED", "edit_flags:MEGATRON"),
        config_dialects=(
            "edit_configs:ARGUMENTS",
            "edit_configs:NEMO",
            "edit_configs:NEMO_LAUNCHER",
            "edit_configs:BRIDGE_MATRIX",
            "edit_configs:BRIDGE_RUN",
            "edit_configs:BRIDGE",
        ),
        logs=("read_log:MegatronLog",),
        short_runs=("short_run:settings",),
    ),
    Support("simumax", data_readers=("read_config:read",), config_dialects=("edit_config:STRATEGY",)),
    Support(
        "scripts",  # last, as its command readers go by flags and files, whatever the program
        text_readers=("read:read",),
        command_readers=("read_megatron:TRAINING", "read_megatron:ANY", "read_config:READER"),
    ),
)
