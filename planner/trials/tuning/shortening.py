"""Cuts a run's settings down to a trial's, and notes on the way which paths the run reads and which it writes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from planner.frameworks.editing.dialect import Values, Written
from planner.frameworks.registry import FRAMEWORKS

_OUTPUT_SETTING = re.compile(r"(save|load|dir|path|folder|checkpoint)$")  # among those that a trial changes
_INPUT_SETTING = re.compile(r"model|data|token|vocab|merge|adapter|assets|config|deepspeed")
_WRITTEN_ANYWAY = re.compile(r"save|output|log|cache|prepared|tokenized")


class Shortening:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.has_found_the_run = False
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.output_flags: list[str] = []  # a script may work out their values only when it runs

    def changes(self, written: Written) -> Values:
        """For one command or config."""
        changes = next(filter(None, self._changes_by_framework(written)), {})
        self.has_found_the_run |= bool(changes)
        for name in filter(_OUTPUT_SETTING.search, changes):
            if name.startswith("--"):
                self.output_flags.append(name)
            elif isinstance(path := written.get(name), str):
                self.outputs.append(path)
        for name, text in _texts(written.values):
            if _INPUT_SETTING.search(name) and not _WRITTEN_ANYWAY.search(name):
                self.inputs.append(text)
        return dict(changes)

    def _changes_by_framework(self, written: Written) -> Iterator[Values | None]:
        for support in FRAMEWORKS:
            for name in support.short_runs:
                yield support.load(name)(written, self._steps)


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each with the name of the innermost setting that holds it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, name)
