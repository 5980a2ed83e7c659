"""Merges the per-rank files of Megatron's tracer. Ranks share no clock, so each iteration starts them together."""

import itertools
import math
import pickle
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from planner.evidence.streams import Progress
from planner.evidence.traces import chrome
from planner.evidence.traces.chrome import Event
from simulator.errors import InputError
from simulator.spec.record import MAX_GPUS

AXES = ("data", "pipeline", "tensor")
MOST_NAMED = 8
_COLOURS = {
    "forward": "thread_state_running",
    "forward-warmup": "thread_state_running",
    "backward": "thread_state_iowait",
    "backward-cooldown": "thread_state_iowait",
    "exchange-next": "thread_state_runnable",
    "exchange-prev": "thread_state_sleeping",
    "allreduce": "light_memory_dump",
    "optimizer": "detailed_memory_dump",
}
_COLOURS_BY_PREFIX = {"recv-": "rail_response", "send-": "rail_animation"}

Place = tuple[int, ...]  # along AXES


class _Iteration(NamedTuple):
    pad_ns: int
    duration_ns: int
    records: list[tuple[int, Event]]  # with their times


def _coordinates(name: str) -> Place | None:
    pairs = dict(re.findall(r"([a-z]+)-(\d{1,7})(?!\d)", name.lower()))
    return tuple(int(pairs[axis]) for axis in AXES) if pairs.keys() >= set(AXES) else None


def is_rank_file(path: Path) -> bool:
    return path.name.lower().startswith("benchmark-") and _coordinates(path.name) is not None


def _label(place: Place) -> str:
    return "-".join(f"{axis}-{at}" for axis, at in zip(AXES, place, strict=True))


class MegatronRanks:
    format = "megatron"
    top = None  # the merged file is a bare array

    def __init__(self, paths: list[Path], notes: list[str]) -> None:
        self._notes = notes
        self._files = dict[Place, Path]()
        self.durations_s: list[float] = []  # of each iteration on its slowest rank, once `events` has run
        for path in paths:
            place = _coordinates(path.name)
            assert place is not None
            if self._files.setdefault(place, path) != path:
                raise InputError(f"{self._files[place]} and {path} are both {_label(place)}; keep one of them")
        folder = paths[0].resolve().parent
        named = _coordinates(folder.name) or _coordinates(folder.parent.name) or (0, 0, 0)
        self._sizes = [max(size, 1 + max(seen)) for size, *seen in zip(named, *self._files, strict=True)]
        if math.prod(self._sizes) > MAX_GPUS:
            raise InputError(f"the names in {folder} imply more than {MAX_GPUS:,} ranks")
        self.ranks = len(self._files)
        if missing := [place for place in itertools.product(*map(range, self._sizes)) if place not in self._files]:
            notes.append(f"{len(missing)} of {math.prod(self._sizes)} ranks have no file: {_some(missing)}")

    def events(self, progress: Progress | None) -> Iterator[Event]:
        """By iteration, then by time. Only one iteration is in memory; the rest wait in a temporary file."""
        with tempfile.TemporaryFile() as spool:
            kept: list[list[tuple[Place, int, int, int]]] = []  # for each iteration: rank, pad, duration, offset
            counts = dict.fromkeys(self._files, 0)
            for place, path in sorted(self._files.items()):
                for number, iteration in enumerate(_iterations(path, self._notes, progress)):
                    if number == len(kept):
                        kept.append([])
                    kept[number].append((place, iteration.pad_ns, iteration.duration_ns, spool.tell()))
                    try:
                        pickle.dump(iteration.records, spool)
                    except RecursionError:
                        raise InputError(f"{path}: a record is nested too deeply") from None
                    counts[place] += 1
            if not kept:
                raise InputError("no rank has a whole iteration" + "".join(f"; {note}" for note in self._notes[:2]))
            for count in sorted(set(counts.values()) - {len(kept)}):
                short = [place for place, own in counts.items() if own == count]
                self._notes.append(f"only {count} of the {len(kept)} iterations are whole on {_some(short)}")
            start_ns = 0
            for number, parts in enumerate(kept):
                start_ns += max(pad_ns for _, pad_ns, _, _ in parts)
                timed = []
                for place, _, _, offset in parts:
                    spool.seek(offset)
                    timed += [(time_ns, place, record) for time_ns, record in pickle.load(spool)]
                timed.sort(key=lambda item: item[0])
                for time_ns, (data, pipeline, tensor), record in timed:
                    yield _event(record, (start_ns + time_ns) // 1000, data * self._sizes[1] + pipeline, tensor, number)
                duration_ns = max(duration_ns for _, _, duration_ns, _ in parts)
                self.durations_s.append(duration_ns / 1e9)
                start_ns += duration_ns


def _some(places: list[Place]) -> str:
    more = f" and {len(places) - MOST_NAMED} more" if len(places) > MOST_NAMED else ""
    return ", ".join(map(_label, places[:MOST_NAMED])) + more


def _iterations(path: Path, notes: list[str], progress: Progress | None) -> Iterator[_Iteration]:
    """The whole ones. Records outside an iteration are dropped, as the tracer's own merge does."""
    records: list[tuple[int, Event]] | None = None
    pad_ns = 0
    skipped = 0
    noted = len(notes)
    for record in chrome.events(path, notes, progress):
        name = record.get("name")
        phase = record.get("ph")
        if name == "iteration" and phase == "B" and records is None:
            records = []
            pad_ns = _nanoseconds(record.get("pad_before")) or 0
        elif name == "iteration":
            duration_ns = _nanoseconds(record.get("duration_wall"))
            if records is None or phase != "E" or duration_ns is None:  # later ones would get the wrong numbers
                notes.append(f"{path} has an iteration without its start or its end; the rest of it is left out")
                return
            yield _Iteration(pad_ns, duration_ns, records)
            records = None
        elif records is not None:
            time_ns = _nanoseconds(record.pop("rel_ts", None))
            if time_ns is None or not isinstance(name, str) or not isinstance(phase, str):
                skipped += 1
            else:
                records.append((time_ns, record))
    if records is not None and len(notes) == noted:
        notes.append(f"{path} ends inside an iteration")
    if skipped:
        notes.append(f"{path}: skipped {skipped:,} records that lack a name, a phase or a time")


def _nanoseconds(value: object) -> int | None:
    time_ns = chrome.number(value)
    return None if time_ns is None or time_ns < 0 else int(time_ns)


def _event(record: Event, time_us: int, pid: int, tid: int, iteration: int) -> Event:
    name = record.pop("name")
    phase = record.pop("ph")
    colour = _COLOURS.get(name) or _COLOURS_BY_PREFIX.get(name[:5], "thread_state_unknown")
    event = {"name": name, "cname": colour, "ph": phase, "ts": time_us, "pid": pid, "tid": tid}
    if "cat" in record:
        event["cat"] = record.pop("cat")
    event["args"] = {**record, "iteration": iteration}
    return event
