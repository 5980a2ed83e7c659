"""Chrome traces as streams of events, in and out."""

import gzip
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ijson

from planner.evidence import streams
from planner.files import replacing
from simulator.errors import InputError

Event = dict[str, Any]
MAX_NESTING = 2000  # the parser's memory grows with the square of the depth
MAX_DIGITS = 1000  # the parser crashes on a whole number that Python refuses, from 4,300 digits
MAX_HEADER_VALUES = 2_000_000
_NOT_FINITE = re.compile(r'": -?(?:nan|inf|NaN|Infinity)\b')
_DAMAGE = (ijson.JSONError, ValueError, ArithmeticError)
_encode = json.JSONEncoder(separators=(",", ":"), default=float, check_circular=False).encode


class _Utf8:
    """The parser stops at a byte that is not UTF-8 and at a number that is not finite. Neither should cost a trace."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace", newline="")

    def read(self, size: int) -> bytes:
        text = self._text.read(size) + self._text.readline(size)  # whole lines, so that no value is split
        if text.count("[") + text.count("{") - text.count("]") - text.count("}") > MAX_NESTING:
            raise ValueError("nested too deeply")
        if any(text[at : at + MAX_DIGITS].isdigit() for at in range(0, len(text) - MAX_DIGITS, MAX_DIGITS)):
            raise ValueError("a number is too long")
        return _NOT_FINITE.sub('": null', text).encode()


def is_array(head: bytes) -> bool:
    return head.decode("utf-8-sig", "replace").lstrip().startswith("[")


def events(path: Path, damage: list[str], progress: streams.Progress | None = None) -> Iterator[Event]:
    """The events up to the end of the file, or up to a fault, which is then added to `damage`."""
    prefix = "item" if is_array(streams.head(path)) else "traceEvents.item"
    count = 0
    with streams.contents(path, [], progress) as stream:
        try:
            for event in ijson.items(_Utf8(stream), prefix):
                if isinstance(event, dict):
                    count += 1
                    yield event
        except _DAMAGE:
            damage.append(f"{path} is cut off or damaged after {count:,} events")


def header(path: Path) -> dict[str, Any] | None:
    """The keys ahead of `traceEvents`; None for a file that has no such key."""
    builder = ijson.ObjectBuilder()
    with streams.contents(path, []) as stream:
        try:
            for count, (prefix, kind, value) in enumerate(ijson.parse(_Utf8(stream))):
                if (prefix, kind, value) == ("", "map_key", "traceEvents"):
                    return dict(builder.value)
                if (not count and kind != "start_map") or count > MAX_HEADER_VALUES:
                    break
                builder.event(kind, value)
        except _DAMAGE:
            pass
    return None


def number(value: Any) -> float | None:
    """A time or an id as a float. Some profilers quote them."""
    try:
        return result if abs(result := float(value)) < 1e19 else None
    except (TypeError, ValueError, OverflowError):
        return None


def index(value: Any) -> int | None:
    if type(value) is int:  # a float would round a time in nanoseconds
        return value if 0 <= value < 10**19 else None
    result = number(value)
    return None if result is None or result < 0 or result != math.floor(result) else int(result)


def arguments(event: Event) -> dict[str, Any]:
    return args if isinstance(args := event.get("args"), dict) else {}


def lane_name(pid: int, tid: int | None, name: str) -> Event:
    """Names a process, or one of its threads."""
    kind = "process_name" if tid is None else "thread_name"
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid or 0, "args": {"name": name}}


def span(name: str, pid: int, tid: int, start_s: float, end_s: float, **args: Any) -> Event:
    start_us = round(1e6 * start_s, 3)
    end_us = round(1e6 * end_s, 3)
    return {"name": name, "ph": "X", "pid": pid, "tid": tid, "ts": start_us, "dur": end_us - start_us, "args": args}


def write(path: Path, trace: Iterable[Event], top: Mapping[str, Any] | None = None) -> int:
    """A bare array, or an object that starts with the keys of `top`. Gzipped if the name says so. Returns the count."""
    count = 0
    packs = path.suffix.lower() == ".gz"
    with replacing(path, binary=True) as raw, gzip.GzipFile("", "wb", 3, raw, 0) if packs else nullcontext(raw) as file:
        file.write(("[" if top is None else _encode({**top, "traceEvents": []})[:-2]).encode())
        try:
            for count, event in enumerate(trace, 1):
                file.write((("\n" if count == 1 else ",\n") + _encode(event)).encode())
        except RecursionError:
            raise InputError("an event is nested too deeply") from None
        file.write(b"\n]\n" if top is None else b"\n]}\n")
    return count
