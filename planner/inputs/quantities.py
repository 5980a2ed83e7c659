"""Flags that carry a unit or a range."""

import math
import re
from collections.abc import Mapping

from simulator.errors import InputError

MAX_POINTS = 256
# As in SAPP and on vendors' sheets, these are binary whichever way they are spelt.
BYTES = {"": 2**20, "mb": 2**20, "mib": 2**20, "m": 2**20, "gb": 2**30, "gib": 2**30, "g": 2**30}
TOKENS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
DAYS = {"": 1, "d": 1, "day": 1, "days": 1, "h": 1 / 24, "hour": 1 / 24, "hours": 1 / 24, "w": 7, "week": 7, "weeks": 7}
SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def quantity(flag: str, text: str, units: Mapping[str, float], examples: str) -> float:
    """A positive number, with one of the units after it."""
    word = text.strip().lower()
    unit = max((unit for unit in units if word.endswith(unit)), key=len)
    try:
        value = float(word.removesuffix(unit)) * units[unit]
    except ValueError:
        value = math.nan
    if not 1e-9 <= value <= 1e18:
        raise InputError(f"{flag} should be a positive amount such as {examples}, not {text[:40]!r}")
    return value


def is_several(text: str | None) -> bool:
    return text is not None and ("," in text or ".." in text)


def counts(flag: str, text: str) -> list[int]:
    """`64,128`, `64..1024` (doubling, with both ends) and `64..256:32` (in steps), or a list of these."""
    if re.fullmatch(r"\d{1,3},\d{3}", text := text.strip()):
        whole = int(text.replace(",", ""))
        if whole and whole // (whole & -whole) <= 3:  # a power of two, or three times one
            raise InputError(f"{flag} {text} could be one count or two; write {whole}, or put the larger one first")
    values: list[int] = []
    for item in filter(str.strip, text.split(",")):
        span, stepped, step = item.partition(":")
        first, ranged, last = span.partition("..")
        low = _count(flag, first)
        high = _count(flag, last if ranged else first)
        if high < low or (stepped and not ranged):
            raise InputError(f"{flag}: {item.strip()!r} is no range; write one as 64..1024 or 64..256:32")
        doublings = (low << n for n in range((high // low).bit_length()))
        values += range(low, high + 1, _count(flag, step))[: MAX_POINTS + 1] if stepped else [*doublings, high]
    if not values:
        raise InputError(f"{flag} lists no value")
    return sorted(set(values))


def _count(flag: str, text: str) -> int:
    value = quantity(flag, text, {"": 1}, "64, a list 64,128 or a range 64..1024")
    if text.strip().startswith("0"):
        raise InputError(f"{flag}: {text.strip()!r} starts with 0; a comma separates values, so write 1024 without one")
    if value != int(value):
        raise InputError(f"{flag} should be whole numbers, not {text.strip()!r}")
    return int(value)
