"""What `apply` edits: a config, a list of flags or a command, each with the dialect that it is written in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from planner.frameworks.editing.dialect import ABSENT, Dialect, Values, Written
from planner.frameworks.editing.draft import Draft
from planner.frameworks.registry import FRAMEWORKS
from planner.inputs.settings import UnknownAfterFlag


class Document(ABC):
    holds_environment = False  # only a script does

    def __init__(self, path: Path, dialect: Dialect, written: Written) -> None:
        self.path = path
        self.dialect = dialect
        self.written = written

    def current(self, name: str) -> Any:
        return self.written.get(name)

    @abstractmethod
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        """Make the changes, and return notes on them. `usual` holds the dialect's settings, in its order."""


class ConfigFile(Document):
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        for name, value in changes.items():
            draft.texts[self.path] = with_key(draft.text(self.path), self.written.suffix, name, value)
        return []


def with_key(text: str, suffix: str, name: str, value: Any) -> str:
    """A config's text with one dotted key set or removed. The libraries are imported only for their own format."""
    if suffix == ".toml":
        from planner.frameworks.editing import toml_keys

        return toml_keys.with_key(text, name.split("."), value)
    from planner.frameworks.editing import yaml_keys

    return yaml_keys.with_key(text, name.split("."), value, is_json=suffix == ".json")


def is_same(name: str, current: Any, wanted: Any) -> bool:
    """Whether a setting already has the wanted value. On a command line every value is text."""
    if current is ABSENT or wanted is ABSENT:
        return current is wanted
    if wanted is True and isinstance(current, UnknownAfterFlag):  # the switch is on, whatever follows it
        return True
    if name.startswith("--") and not isinstance(current, bool):
        return _as_words(current) == _as_words(wanted)
    return bool(_as_lists(current) == _as_lists(wanted)) and isinstance(current, bool) == isinstance(wanted, bool)


def _as_words(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def flag_dialect(written: Written) -> Dialect | None:
    dialects = (support.load(name) for support in FRAMEWORKS for name in support.flag_dialects)
    return _first(dialects, written)


def config_dialect(written: Written) -> Dialect | None:
    dialects = (support.load(name) for support in FRAMEWORKS for name in support.config_dialects)
    return _first(dialects, written)


def _first(dialects: Iterator[Dialect], written: Written) -> Dialect | None:
    return next((dialect for dialect in dialects if dialect.recognises(written)), None)
