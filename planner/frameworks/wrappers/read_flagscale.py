"""FlagScale's YAML, which nests Megatron's flags under `system`, `model` and `data`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from planner.files import naming
from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.inputs.interpolation import overlaid, resolved
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings
from simulator.errors import InputError

_SECTIONS = ("system", "model", "data")
_TELLING_IN_SYSTEM = {"tensor_model_parallel_size", "pipeline_model_parallel_size", "precision", "checkpoint"}


def read(source: Source) -> Reading | None:
    if _is_training_config(source):
        return _read(Settings(resolved(source.data)), "")
    if _is_training_config(source, "train"):
        return _read(Settings(resolved(source.data)), "train.")
    if {"task", "runner"} <= source.keys_at("experiment"):
        return _read(Settings(resolved(_with_training_config(source))), "train.")
    return None


def _is_training_config(source: Source, *path: str) -> bool:
    return bool(source.keys_at(*path, "system") & _TELLING_IN_SYSTEM and source.keys_at(*path, "model"))


def _with_training_config(source: Source) -> dict[str, Any]:
    """An experiment's file names its training config in Hydra's list of defaults, as `- train: 7b`."""
    defaults = source.data.get("defaults")
    entries = defaults if isinstance(defaults, list) else []
    names = [entry["train"] for entry in entries if isinstance(entry, Mapping) and "train" in entry]
    if not names:
        raise InputError("this is FlagScale's file for an experiment, and it names no training config")
    path = source.path.parent / "train" / f"{names[0]}.yaml"
    if not os.path.isfile(path):
        raise InputError(f"FlagScale's training config {path} is not there; give that file instead")
    with naming(path):
        training = Source(path).data
    return overlaid({"train": training}, source.data)


def _sections_within(section: Settings, path: str) -> Iterator[str]:
    """A section and all that lie in it. FlagScale makes a flag of each key, wherever it stands."""
    yield path
    for key, value in section.values.items():
        if isinstance(value, Mapping) and "." not in str(key):
            yield from _sections_within(section.section(str(key)), f"{path}.{key}")


def _read(file: Settings, prefix: str) -> Reading:
    paths = ["", "train"] if prefix else [""]
    for name in _SECTIONS:
        paths += _sections_within(file.section(prefix + name), prefix + name)
    runner = file.section("experiment.runner")

    def world_size() -> int | None:
        per_node = runner.count("nproc_per_node")
        return per_node and per_node * runner.count("nnodes", default=1)

    rules = {"world_size": world_size, "nproc_per_node": lambda: runner.count("nproc_per_node")}
    return from_settings(file.flattened(*paths).with_rules(rules), FrontEnd("flagscale"))
