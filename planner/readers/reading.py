"""The normal form that every reader ends in."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from planner.files import read_data, read_text


@dataclass
class Reading:
    """A part of a plan. `values` has the plan record's keys; any section or key may be missing."""

    values: dict[str, Any]
    notes: list[str] = field(default_factory=list)  # what the user should know, shown as warnings
    # Keys that the file sets to something unreadable, such as "job.global_batch", with the reason.
    # They get no default: the user must supply them.
    unknown: dict[str, str] = field(default_factory=dict)
    # Some formats give the micro-batches of a step instead of the global batch.
    micro_batches: int | None = None


class Source:
    """An input file, read and parsed at most once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.suffix = path.suffix.lower()

    @cached_property
    def text(self) -> str:
        return read_text(self.path)

    @cached_property
    def data(self) -> Any:
        """The file as YAML or JSON."""
        return read_data(self.path)
