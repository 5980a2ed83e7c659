"""Typed access to another program's settings, with errors that use that program's names."""

import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, overload

from pydantic import TypeAdapter, ValidationError

from planner.inputs.reading import Unknown
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS, MAX_SIZE, Gib, NonNegative, Numeric

_KINDS: dict[str, Any] = {
    "a whole number": Annotated[int, Numeric],
    "a number": NonNegative,
    "true or false": bool,
    "a size in GB": Gib,
}
_OFF = ("", "0", "0.0", "false", "none", "null", "no", "off", "disable", "disabled", "[]")


class UnknownAfterFlag(Unknown):
    """A flag is there, but the word after it is unknown. If the flag is a switch, it is on."""


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])


def convert(kind: str, value: Any, name: str) -> Any:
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


class Settings:
    """Each getter takes the names that a setting goes by, and reads the first that is set. Dots enter sections."""

    def __init__(self, values: Mapping[str, Any], spell: Callable[[str], str] = str) -> None:
        self.values = values
        self.spell = spell

    def _at(self, name: str) -> Any:
        value: Any = self.values
        steps = name.split(".")
        for depth, step in enumerate(steps):
            if value is None or isinstance(value, Unknown):
                break
            if not isinstance(value, Mapping):
                raise InputError(f"{self.spell('.'.join(steps[:depth]))}: expected keys and values")
            value = value.get(step)
        return None if isinstance(value, str) and value.strip() in ("", "None", "null") else value

    def _find(self, names: tuple[str, ...]) -> tuple[Any, str]:
        for name in names:
            if isinstance(value := self._at(name), Unknown):
                raise Unknown(f"{self.spell(name)} {value}")
            if value is not None:
                return value, self.spell(name)
        return None, self.spell(names[0])

    def has(self, *names: str) -> bool:
        return any(self._at(name) is not None for name in names)

    def uses(self, *names: str) -> bool:
        """Whether a setting is anything but off. One that is unknown may be on."""
        return any(str(self._at(name)).lower() not in _OFF for name in names)

    def raw(self, *names: str) -> Any:
        return self._find(names)[0]

    def section(self, name: str) -> "Settings":
        values = self._at(name) or {}
        if not isinstance(values, Mapping):
            raise InputError(f"{self.spell(name)}: expected keys and values")
        return Settings(values, lambda key: self.spell(f"{name}.{key}"))

    def renamed(self, names: Mapping[str, str]) -> "Settings":
        """These settings, with some also under new names. Each new name lists its old ones, between spaces."""
        found = {new: next(filter(self.has, old.split()), old.split()[0]) for new, old in names.items()}
        values = {new: self._at(old) for new, old in found.items() if self.has(old)}
        return Settings(
            {**self.values, **values},
            lambda name: self.spell(name if name in self.values and name not in values else found.get(name, name)),
        )

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        return Settings({**self.values, **values}, self.spell)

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
        return self.with_values({name: value for name, value in values.items() if not self.has(name)})

    @overload
    def count(self, *names: str, default: int, least: int = 1, most: int = MAX_SIZE) -> int: ...
    @overload
    def count(self, *names: str, least: int = 1, most: int = MAX_SIZE) -> int | None: ...
    def count(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int | None:
        value, name = self._find(names)
        return default if value is None else whole(value, name, least, most)

    def need(self, *names: str, most: int = MAX_SIZE) -> int:
        """A count that has no default."""
        if (count := self.count(*names, most=most)) is None:
            raise Unknown(f"{self.spell(names[0])} is not set")
        return count

    def number(self, *names: str, default: float = 0) -> float:
        value, name = self._find(names)
        return default if value is None else float(convert("a number", value, name))

    def on(self, *names: str, default: bool = False) -> bool:
        """Whether any of these switches is on."""
        if any(isinstance(self._at(name), UnknownAfterFlag) for name in names):
            return True
        given = [self._find((name,)) for name in names if self.has(name)]
        return any(convert("true or false", value, name) for value, name in given) if given else default

    def word(self, *names: str, default: str = "") -> str:
        value = self.raw(*names)
        return default if value is None else str(value).strip().lower()

    def choice(self, name: str, meanings: Mapping[str, Any], default: str) -> Any:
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
        return [whole(item, self._find(names)[1], least, most) for item in self.items(*names)]

    def notes(self, cases: "Cases") -> list[str]:
        """Those whose condition holds. One that depends on an unknown value is left out."""
        notes = []
        for applies, note in cases:
            with suppress(Unknown):
                notes += [note] * bool(applies(self))
        return notes

    def unmodelled(self, effects: Mapping[str, str]) -> list[str]:
        """A note for each setting in use that the estimate leaves out. A key holds names, between spaces."""
        used = {
            effect: [self.spell(name) for name in names.split() if self.uses(name)] for names, effect in effects.items()
        }
        return [f"not modelled: {', '.join(names)} ({effect})" for effect, names in used.items() if names]


Cases = list[tuple[Callable[[Settings], object], str]]
LESS_MEMORY = "the real run needs less memory"
MORE_MEMORY = "the real run needs more memory"
FASTER = "the real run may be faster"
SLOWER = "the real run may be slower"
DIFFERS = "time and memory may differ"
