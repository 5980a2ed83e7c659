"""The normal form that every reader ends in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from planner.files import parse_json, parse_yaml, read_text
from planner.inputs.caller import Caller
from simulator.errors import InputError

DATA_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
# A line with one of these starts a training job.
LAUNCH_FLAG = re.compile(r"--(num-layers|micro-batch-size|[a-z]+-model-parallel-size)\b")


class Unknown(Exception):
    """Stands for a value that a file does not give. Using it raises it, so what follows from it is unknown too."""


@dataclass
class Reading:
    """A part of a plan. `values` has the plan record's keys; any section or key may be missing."""

    values: dict[str, Any]
    notes: list[str] = field(default_factory=list)  # what the user should know, shown as warnings
    # Keys that the file lacks or sets to something unreadable, such as "job.global_batch", with the reason.
    # They get no default: a flag or another input must supply them.
    unknown: dict[str, str] = field(default_factory=dict)
    # Some formats give the micro-batches of a step instead of the global batch.
    micro_batches: int | None = None
    # For a file whose meaning depends on the model or the device: reads it again, given all the inputs' values.
    refine: "Callable[[Mapping[str, Any]], Reading] | None" = None
    # Settings that were left out, and that may decide the shape or the layout, or need more memory. See `accounting`.
    doubts: list[str] = field(default_factory=list)
    # Sizes such as "moe.experts" that the file changes in a model whose shape it leaves to another input.
    model_changes: dict[str, int] = field(default_factory=dict)
    # How the model's checkpoint is quantised, if it is. What follows depends on the job: see `huggingface.quantised`.
    quantisation: str | None = None

    def warn_of_more_memory(self, setting: str, note: str) -> None:
        """For a setting that is priced too kindly, so that no verdict may stand without it."""
        self.notes.append(note)
        self.doubts.append(setting)

    def fill(self, section: str, **rules: Callable[[], Any]) -> None:
        """Set each key of a section to its rule's result. None leaves the key out."""
        for key, rule in rules.items():
            try:
                if (value := rule()) is not None:
                    self.values.setdefault(section, {})[key] = value
            except Unknown as why:
                self.unknown[f"{section}.{key}"] = str(why)

    def count_micro_batches(self, rule: Callable[[], int]) -> None:
        try:
            self.micro_batches = rule()
        except Unknown as why:
            self.unknown["job.global_batch"] = str(why)


class Source:
    """An input file, read and parsed at most once."""

    def __init__(self, path: Path, caller: Caller | None = None) -> None:
        self.path = path
        self.caller = caller or Caller()  # if the file is a launch script
        self.suffix = path.suffix.lower()

    @classmethod
    def of_text(cls, name: str, text: str) -> "Source":
        """A file that exists only once a script has written it."""
        source = cls(Path(name))
        source.text = text
        return source

    @cached_property
    def text(self) -> str:
        return read_text(self.path)

    @cached_property
    def data(self) -> Any:
        """The file as YAML, JSON or TOML."""
        if self.suffix != ".toml":
            return parse_json(self.text) if self.suffix == ".json" else parse_yaml(self.text)
        import tomllib

        try:
            return tomllib.loads(self.text)
        except RecursionError:
            raise InputError("nested too deeply") from None
        except ValueError as error:
            raise InputError(f"not valid TOML: {error}") from None

    def keys_at(self, *path: str) -> set[Any]:
        """The keys at top level or in a nested section, by which a format is recognised."""
        data = self.data
        for step in path:
            data = data.get(step) if isinstance(data, Mapping) else None
        return set(data) if isinstance(data, Mapping) else set()
