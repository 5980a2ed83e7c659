"""Typed values from another tool's config. An error names that tool's key, not ours."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from simulator.errors import InputError
from simulator.spec.record import Layers, NonNegative, Size, SizeOrZero


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"allow_inf_nan": False})


class Keys:
    """`names` gives other spellings of keys. An absent or null key takes its entry in `defaults`."""

    def __init__(
        self,
        given: Any,
        where: str = "",
        defaults: Mapping[str, Any] | None = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"{where or 'the config'}: expected keys and values")
        self.given, self.where, self.defaults, self.names = given, where, defaults or {}, names or {}

    def spelt(self, key: str) -> str:
        return key if key in self.given and self.given.get(self.names.get(key)) is None else self.names.get(key, key)

    def path(self, key: str) -> str:
        return f"{self.where}.{self.spelt(key)}".lstrip(".")

    def has(self, key: str) -> bool:
        return self.given.get(self.spelt(key)) is not None

    def raw(self, key: str) -> Any:
        return self.given[self.spelt(key)] if self.has(key) else self.defaults.get(key)

    def typed(self, key: str, kind: Any, default: Any = None) -> Any:
        """Without a default, the key is required."""
        if (value := self.raw(key)) is None:
            if default is None:
                raise InputError(f"{self.path(key)} is missing")
            return default
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            found = "" if problem["type"] == "value_error" else f", not {problem['input']!r:.40}"
            raise InputError(f"{self.path(key)}: {cause}{found}") from None

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.typed(key, Size, default))

    def count(self, key: str) -> int:
        return int(self.typed(key, SizeOrZero, 0))

    def layers(self, key: str, default: int | None = None) -> int:
        return int(self.typed(key, Layers, default))

    def number(self, key: str, default: float = 0) -> float:
        return float(self.typed(key, NonNegative, default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.typed(key, bool, default))

    def word(self, key: str, default: str | None = None) -> str:
        return str(self.typed(key, str, default)).strip().lower()

    def counts(self, key: str) -> list[int]:
        return list(self.typed(key, list[SizeOrZero], []))

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Keys":
        return Keys(self.raw(key) if self.has(key) else {}, self.path(key), defaults)
