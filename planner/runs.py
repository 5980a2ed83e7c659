"""Prices a JSON Lines file of plans, a few records at a time."""

import json
from collections.abc import Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from planner import catalog
from planner.files import MAX_FILE_BYTES, parse_json
from planner.inputs.loading import complete, gather, with_files_beside
from planner.plan import SECTIONS, Plan
from planner.scenarios import all_priced
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec.record import Record, Size, parse_value

# To take many records through each step together is a quarter faster: the step's code stays in the CPU's caches.
RECORDS_AT_ONCE = 64


class Outcome(NamedTuple):
    """A record's priced plan, or else why it has none."""

    line: int
    id: Any
    plan: Plan | None = None
    error: str | None = None

    def fits(self, tolerance_gib: float) -> bool:
        if not self.plan or not (predicted := self.plan.predicted) or predicted.overfills_host:
            return False
        limit_gib = predicted.capacity_gib - (self.plan.margin_gib or 0) + tolerance_gib
        return all(rank.needed_gib <= limit_gib for rank in predicted.memory_by_rank)

    def to_dict(self) -> dict[str, Any]:
        if self.plan and self.plan.predicted:
            objections = {"objections": list(self.plan.objections)} if self.plan.objections else {}
            return {"id": self.id, **self.plan.predicted.to_dict(), **objections}
        return {"id": self.id, "error": self.error, "line": self.line}


def estimate_runs(path: Path, settings: Mapping[str, Any], hook: Hook | None = None) -> Iterator[Outcome]:
    """`settings` apply to each record. A record without an `id` takes its line's number."""
    settings = _resolved(settings)
    lines = _lines(path)
    at_once = RECORDS_AT_ONCE if path.is_file() else 1  # a pipe's writer may wait for each answer
    while batch := list(islice(lines, at_once)):
        yield from _outcomes(batch, path.parent, settings, hook)


def _outcomes(
    batch: list[tuple[int, str]], folder: Path, settings: Mapping[str, Any], hook: Hook | None
) -> list[Outcome]:
    """If any record fails, each is tried alone."""
    names: list[Any] = [number for number, _ in batch]
    try:
        records = [with_files_beside(_record(line), folder) for _, line in batch]
        names = [_id(record, number) for record, (number, _) in zip(records, batch, strict=True)]
        readings = [gather(record, settings) for record in records]
        plans = all_priced([complete(reading) for reading in readings], hook)
    except Exception as error:
        if len(batch) > 1:
            return [outcome for line in batch for outcome in _outcomes([line], folder, settings, hook)]
        ((number, _),) = batch
        return [Outcome(number, names[0], error=_cause(error))]
    return [Outcome(number, name, plan) for (number, _), name, plan in zip(batch, names, plans, strict=True)]


def _cause(error: Exception) -> str:
    """Even a fault of ours, or of a hook, must not cost the other records."""
    if isinstance(error, InputError):
        return str(error)
    return f"could not be priced: {type(error).__name__}: {error}"


def _resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read the files that flags name once, and refuse a bad flag before it fails every record."""
    values = gather([], {key: value for key, value in settings.items() if key != "vocab"}).values
    resolved = {**settings, **{key: values[key] for key in ("model", "calibration") if key in settings}}
    if "device" in settings:
        resolved["device"] = catalog.cluster_device(settings["device"])
    records: list[type[Record]] = [Plan, *SECTIONS.values()]
    for record in records:
        for key in record.model_fields.keys() & settings.keys() - {"model", "device", "calibration"}:
            parse_value(record.model_fields[key].rebuild_annotation(), settings[key], key)
    if "vocab" in settings:
        parse_value(Size, settings["vocab"], "vocab")
    if "framework" in settings:
        catalog.framework(settings["framework"])
    return resolved


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold a record, cut just past the limit. A byte that is not UTF-8 spoils only its line."""
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number in count(1):
                line = rest = file.readline(MAX_FILE_BYTES + 1)
                if not line:
                    return
                line = line.removeprefix("\ufeff")  # on any line, as files get joined
                if line.strip()[:1] not in ("", "#"):
                    yield number, line
                while len(rest) > MAX_FILE_BYTES and not rest.endswith("\n"):
                    rest = file.readline(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _record(line: str) -> dict[str, Any]:
    if len(line) > MAX_FILE_BYTES:
        raise InputError(f"longer than the limit of {MAX_FILE_BYTES // 2**20} MiB for a record")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InputError("not UTF-8 text") from None
    if not isinstance(record := parse_json(line), dict):
        raise InputError("expected a plan, as one JSON object on the line")
    return record


def _id(record: Mapping[str, Any], number: int) -> Any:
    name = record.get("id")
    if name is not None and not isinstance(name, str):
        try:
            json.dumps(name, allow_nan=False)
        except ValueError:
            raise InputError("id: should not be NaN or infinite") from None
    return number if name is None else name
