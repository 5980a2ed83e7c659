"""Typed access to another program's settings, with errors that use that program's names.

Every getter records which setting it was asked for, so that `planner.inputs.accounting` can name those that nobody
read. The record is shared by all the views of one input: its sections, and its renamed and amended copies.
"""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, TypeVar, overload

from pydantic import TypeAdapter, ValidationError

from planner.inputs.reading import Unknown
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS, MAX_SIZE, Gib, NonNegative, Numeric

Meaning = TypeVar("Meaning")

_KINDS: dict[str, Any] = {
    "a whole number": Annotated[int, Numeric],
    "a number": NonNegative,
    "true or false": bool,
    "a size in GB": Gib,
    "text": str,
    "a list of text": list[str],
    "lists of whole numbers": list[list[Annotated[int, Numeric]]],
}
_NULL_WORDS = ("", "None", "null")
_OFF_WORDS = ("", "0", "0.0", "false", "none", "null", "no", "off", "disable", "disabled", "[]", "{}")


class UnknownAfterFlag(Unknown):
    """A flag is there, but the word after it is unknown. If the flag is a switch, it is on."""


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind], config={"allow_inf_nan": False})


def convert(kind: str, value: Any, name: str) -> Any:
    """The value as one of `_KINDS`, or an error that names the setting."""
    if isinstance(value, Unknown):
        raise Unknown(f"{name} {value}")
    try:
        return _adapter(kind).validate_python(value.strip() if isinstance(value, str) else value)
    except ValidationError:
        raise InputError(f"{name}: expected {kind}, not {reprlib.repr(value)}") from None


def whole(value: Any, name: str, least: int = 0, most: int = MAX_SIZE) -> int:
    number: int = convert("a whole number", value, name)
    if not least <= number <= most:
        raise InputError(f"{name}: should be from {least} to {most}, not {reprlib.repr(value)}")
    return number


def is_off(value: Any) -> bool:
    """Whether a value switches its setting off. One that is unknown may be on."""
    return str(value).strip().lower() in _OFF_WORDS


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the value of each setting in nested sections."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(frozen=True)
class Settings:
    """Each getter takes the names that a setting goes by, and reads the first that is set. Dots enter sections.

    A null counts as not set. Reading a value that is `Unknown` raises it.
    """

    values: Mapping[str, Any]
    spell: Callable[[str], str] = str  # writes a name as the user's file does
    asked: set[str] = field(default_factory=set)  # the spelt names that a getter was called with
    added: frozenset[str] = frozenset()  # top-level names whose values the reader supplied, not the user
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for top-level names that are not set

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise InputError("expected keys and values")

    # Looking, which does not count as reading.

    def peek(self, name: str) -> Any:
        """The value as it stands, even if it is unknown."""
        value = self._without_default(name)
        return self.defaults.get(name) if value is None else value

    def has(self, *names: str) -> bool:
        """Whether any of these has a value, be it a default."""
        return any(self.peek(name) is not None for name in names)

    def states(self, *names: str) -> bool:
        """Whether any of these has a value other than by default."""
        return any(self._without_default(name) is not None for name in names)

    def given(self) -> Iterator[tuple[str, Any]]:
        """The dotted name and the value of each setting that the user wrote."""
        return leaves({key: value for key, value in self.values.items() if key not in self.added})

    def was_read(self, name: str) -> bool:
        """Whether a getter was asked for this setting, or for the whole of a section that holds it."""
        steps = name.split(".")
        return any(self.spell(".".join(steps[: depth + 1])) in self.asked for depth in range(len(steps)))

    def _without_default(self, name: str) -> Any:
        value: Any = self.values
        steps = name.split(".")
        for depth, step in enumerate(steps):
            if value is None or isinstance(value, Unknown):
                break
            if not isinstance(value, Mapping):
                raise InputError(f"{self.spell('.'.join(steps[:depth]))}: expected keys and values")
            value = value.get(step)
        if isinstance(value, str) and value.strip() in _NULL_WORDS:
            return None
        return value

    # Views.

    def section(self, name: str) -> "Settings":
        values = self.peek(name) or {}
        if not isinstance(values, Mapping):
            raise InputError(f"{self.spell(name)}: expected keys and values")
        return Settings(values, lambda key: self.spell(f"{name}.{key}"), self.asked)

    def flattened(self, *sections: str) -> "Settings":
        """The settings of several sections side by side; "" is the top level. A later one wins, unless it is null."""
        values: dict[str, Any] = {}
        paths: dict[str, str] = {}
        for section in sections:
            own = self.section(section).values if section else self.values
            for key, value in own.items():
                path = f"{section}.{key}" if section else str(key)
                if path in sections:
                    continue
                if key in values and value is None:
                    self.accept(path)
                    continue
                if key in values:
                    self.accept(paths[str(key)])
                values[key] = value
                paths[str(key)] = path
        return Settings(values, _respelt(self.spell, paths), self.asked)

    def renamed(self, names: Mapping[str, str]) -> "Settings":
        """These settings, with some under new names. Each new name lists its old ones, between spaces."""
        values = dict(self.values)
        paths = {}
        for new, olds in names.items():
            stated = [old for old in olds.split() if self.states(old)]
            if stated:
                values[new] = self.peek(stated[0])
                paths[new] = stated[0]
            elif new not in self.values:
                paths[new] = olds.split()[0]
            # One that is null, or that another name overrules, has been dealt with.
            self.accept(*(old for old in olds.split() if old not in stated[:1]))
        return replace(self, values=values, spell=_respelt(self.spell, paths))

    def overlaid(self, other: "Settings") -> "Settings":
        """With the settings of another view of the same input, which win."""

        def spell(name: str) -> str:
            view = other if name.partition(".")[0] in other.values else self
            return view.spell(name)

        added = self.added.difference(other.values) | other.added
        return replace(self, values={**self.values, **other.values}, spell=spell, added=added)

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """With values that the reader supplies. They replace the user's."""
        return replace(self, values={**self.values, **values}, added=self.added.union(values))

    def with_rules(self, rules: Mapping[str, Callable[[], Any]]) -> "Settings":
        """With values that follow from others, and so may be unknown."""
        values = {}
        for name, rule in rules.items():
            try:
                values[name] = rule()
            except Unknown as why:
                values[name] = Unknown(f"is open, as {why}")
        return self.with_values(values)

    def with_defaults(self, values: Mapping[str, Any]) -> "Settings":
        """With values for what is not set. Defaults that are already there stay."""
        kept = {name: value for name, value in self.defaults.items() if value is not None}
        return replace(self, defaults={**values, **kept})

    # Reading.

    def accept(self, *names: str) -> None:
        """Count these settings, or whole sections, as read."""
        self.asked.update(map(self.spell, names))

    def _find(self, names: tuple[str, ...]) -> tuple[Any, str]:
        """The first value that is set, and its name as the user spells it."""
        self.accept(*names)
        for name in names:
            value = self.peek(name)
            if isinstance(value, Unknown):
                raise Unknown(f"{self.spell(name)} {value}")
            if value is not None:
                return value, self.spell(name)
        return None, self.spell(names[0])

    def raw(self, *names: str) -> Any:
        return self._find(names)[0]

    def typed(self, name: str, kind: str, default: Any = None) -> Any:
        """A value of one of the kinds that `convert` knows. Without a default, it is unknown unless set."""
        value, spelt = self._find((name,))
        if value is not None:
            return convert(kind, value, spelt)
        if default is None:
            raise Unknown(f"{spelt} is not set")
        return default

    @overload
    def count(self, *names: str, default: int, least: int = 1, most: int = MAX_SIZE) -> int: ...
    @overload
    def count(self, *names: str, least: int = 1, most: int = MAX_SIZE) -> int | None: ...
    def count(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int | None:
        value, name = self._find(names)
        return default if value is None else whole(value, name, least, most)

    def count_or_zero(self, *names: str) -> int:
        return self.count(*names, default=0, least=0)

    def need(self, *names: str, most: int = MAX_SIZE) -> int:
        """A count that has no default."""
        count = self.count(*names, most=most)
        if count is None:
            raise Unknown(f"{self.spell(names[0])} is not set")
        return count

    def number(self, *names: str, default: float = 0) -> float:
        value, name = self._find(names)
        return default if value is None else float(convert("a number", value, name))

    def on(self, *names: str, default: bool = False) -> bool:
        """Whether any of these switches is on."""
        self.accept(*names)
        if any(isinstance(self.peek(name), UnknownAfterFlag) for name in names):
            return True
        switches = [self._find((name,)) for name in names if self.has(name)]
        if not switches:
            return default
        return any(convert("true or false", value, name) for value, name in switches)

    def uses(self, *names: str) -> bool:
        """Whether any of these is anything but off. One that is unknown may be on."""
        self.accept(*names)
        return not all(is_off(self.peek(name)) for name in names)

    def word(self, *names: str, default: str = "") -> str:
        value = self.raw(*names)
        return default if value is None else str(value).strip().lower()

    def choice(self, name: str, meanings: Mapping[str, Meaning], default: str) -> Meaning:
        """What a word means to us. An enum's or a dtype's prefix, as in `torch.bfloat16`, is left off."""
        word = self.word(name, default=default).rpartition(".")[2]
        if word not in meanings:
            raise InputError(f"{self.spell(name)}: expected one of {', '.join(meanings)}, not {self.word(name)[:40]!r}")
        return meanings[word]

    def items(self, *names: str) -> list[str]:
        """The entries of a list, however it is written or nested."""
        value = self.raw(*names)
        return [] if value is None else re.findall(r"""[^\s,\[\]()'"]+""", str(value))

    def counts(self, *names: str, least: int = 0, most: int = MAX_LAYERS) -> list[int]:
        name = self._find(names)[1]
        return [whole(item, name, least, most) for item in self.items(*names)]

    def notes(self, cases: "Cases") -> list[str]:
        """Those whose condition holds. One that depends on an unknown value is left out."""
        notes = []
        for applies, note in cases:
            with suppress(Unknown):
                if applies(self):
                    notes.append(note)
        return notes


def _respelt(spell: Callable[[str], str], paths: Mapping[str, str]) -> Callable[[str], str]:
    """A spelling for a view whose top-level names stand at other paths in the user's file."""

    def spell_at_its_path(name: str) -> str:
        first, dot, rest = name.partition(".")
        return spell(paths.get(first, first) + dot + rest)

    return spell_at_its_path


Cases = list[tuple[Callable[[Settings], object], str]]
LESS_MEMORY = "the real run needs less memory"
MORE_MEMORY = "the real run needs more memory"
FASTER = "the real run may be faster"
SLOWER = "the real run may be slower"
DIFFERS = "time and memory may differ"
