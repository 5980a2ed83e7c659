"""A search space: each dimension is a value, a list of values, or `auto`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from simulator.errors import InputError
from simulator.spec import Strategy
from simulator.spec.record import suggest

MAX_VALUES = 256  # of one dimension
SPLITS = ("layers_per_stage", "encoder_layers_per_stage")  # a list here is one value


@dataclass(frozen=True)
class Space:
    """`values` has the dimensions that are not `auto`."""

    values: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Space":
        if not isinstance(given, Mapping):
            raise InputError("a space is keys and values, such as `tp: [4, 8]`")
        values = {}
        for name, value in given.items():
            if name not in Strategy.model_fields:
                raise InputError(f"unknown dimension {name!r}; {suggest(str(name), Strategy.model_fields)}")
            if value is not None and str(value).strip().lower() != "auto":
                choices = _choices(name, value)
                if not 1 <= len(choices) <= MAX_VALUES:
                    raise InputError(f"{name}: expected 1 to {MAX_VALUES} values")
                parsed = (getattr(Strategy.parse({name: choice}), name) for choice in choices)
                values[name] = tuple(dict.fromkeys(parsed))
        if any(isinstance(count, tuple) for count in values.get("recompute_layers", ())):
            raise InputError("recompute_layers: a search takes counts or `all`; use --per-stage-recompute for more")
        return cls(values)

    def narrowed(self, given: Mapping[str, Any]) -> "Space":
        """With these dimensions replaced."""
        kept = {name: values for name, values in self.values.items() if given.get(name) is None}
        return Space({**kept, **Space.parse(given).values})

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            return list(map(plain, value)) if isinstance(value, tuple) else value

        listed = {name: plain(values[0] if name in SPLITS else values) for name, values in self.values.items()}
        return {name: listed.get(name, "auto") for name in Strategy.model_fields}


def _choices(name: str, value: Any) -> list[Any]:
    nested = isinstance(value, list | tuple) and any(isinstance(item, list | tuple) for item in value)
    if name in SPLITS or (name == "recompute_modules" and not nested):
        return [value]
    if isinstance(value, str):
        return [item for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]
