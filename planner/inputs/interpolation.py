"""Hydra's YAML: files laid over each other, and `${...}` references where they stand for a whole value."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from planner.inputs.reading import Unknown
from simulator.arithmetic import ceil_div

MAX_LOOKUPS = 32  # for one value
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "multiply": operator.mul,
    "sum": operator.add,
    "divide_floor": operator.floordiv,
    "divide_ceil": ceil_div,
}


def overlaid(base: Mapping[Any, Any], top: Mapping[Any, Any]) -> dict[Any, Any]:
    """One config laid over another, section by section."""
    merged = {**base, **top}
    for key, value in top.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            merged[key] = overlaid(base[key], value)
    return merged


def resolved(root: Mapping[str, Any], value: Any = ..., path: tuple[str, ...] = ()) -> Any:
    """The config with its references filled in. One that leads outside the file is unknown."""
    value = root if value is ... else value
    if isinstance(value, Mapping):
        return {key: resolved(root, item, (*path, key)) for key, item in value.items()}
    try:
        return _follow(root, value, path, [MAX_LOOKUPS])
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return Unknown(f"comes from {value[:60]}")


def _follow(root: Mapping[str, Any], value: Any, path: tuple[str, ...], left: list[int]) -> Any:
    if not isinstance(value, str) or ("${" not in value and value != "???"):
        return value
    left[0] -= 1
    if left[0] < 0 or len(value) > 500:
        raise LookupError
    if call := re.fullmatch(r"\$\{(\w+):\s*(\$\{.*}|\d+)\s*,\s*(\$\{[^{}]*}|\d+)\s*}", value):
        return _ARITHMETIC[call[1]](*(int(_follow(root, part, path, left)) for part in call.groups()[1:]))
    if not (reference := re.fullmatch(r"\$\{(\.*)([\w.]+)}", value)):
        raise LookupError
    steps = tuple(reference[2].split("."))
    if reference[1]:
        steps = path[: -len(reference[1])] + steps
    elif steps[0] not in root:  # NeMo's launcher mounts the file under a group, such as `training`
        steps = steps[1:] or steps
    target: Any = root
    for step in steps:
        target = target[step]
    return _follow(root, target, steps, left)
