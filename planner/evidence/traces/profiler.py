"""Merges the PyTorch profiler's per-rank traces onto one clock, with each rank's processes kept apart."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from planner.evidence import streams
from planner.evidence.traces import chrome
from planner.evidence.traces.chrome import Event
from simulator.errors import InputError
from simulator.spec.record import MAX_GPUS

MERGED_KEY = "mergedRanks"  # marks our output, in which pid // PIDS_PER_RANK is the rank
PIDS_PER_RANK = 1000
MOST_NAMED = 16
_FLOW_IDS_PER_RANK = 2**32  # viewers join arrows by id alone, and each rank counts from the same start


class _File(NamedTuple):
    path: Path
    rank: int
    base_ns: int | None  # what its times count from


class ProfilerRanks:
    format = "profiler"

    def __init__(self, headers: dict[Path, dict[str, Any]], notes: list[str]) -> None:
        self._notes = notes
        self._files = list[_File]()
        self.durations_s: list[float] = []  # the steps are among the events
        world = 0
        sizes = dict[int, Path]()
        for path, header in headers.items():
            tail = _tail(path)
            info = header.get("distributedInfo")
            info = info if isinstance(info, dict) else {}
            rank = chrome.index(info.get("rank"))
            if rank is None:
                named = re.search(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,7})', tail)
                named = named or re.search(r"(?i)rank[-_]?(\d{1,7})", path.name)
                rank = int(named[1]) if named else 0 if len(headers) == 1 else None
            if rank is None or rank >= MAX_GPUS:
                notes.append(f"{path} is left out: it does not say its rank; put it in the name, as in rank3.json")
                continue
            base = re.search(r'"baseTimeNanoseconds"\s*:\s*"?(\d{1,19})', tail)
            base_ns = chrome.index(header.get("baseTimeNanoseconds", base and int(base[1])))
            self._files.append(_File(path, rank, base_ns))
            if size := chrome.index(info.get("world_size")):
                sizes.setdefault(size, path)
            world = max(world, rank + 1, min(MAX_GPUS, size or 0))
        if len(sizes) > 1:
            runs = " and ".join(f"{path} is of {size} ranks" for size, path in list(sizes.items())[:2])
            raise InputError(f"{runs}; keep each run's traces in a folder of its own")
        if not self._files:
            raise InputError(notes[-1])
        self._files.sort(key=lambda file: (file.rank, file.path))
        present = {file.rank for file in self._files}
        self.ranks = len(present)
        if missing := [rank for rank in range(world) if rank not in present]:
            more = f" and {len(missing) - MOST_NAMED} more" if len(missing) > MOST_NAMED else ""
            names = ", ".join(map(str, missing[:MOST_NAMED]))
            notes.append(f"{len(missing)} of {world} ranks have no file: {names}{more}")
        # A file that is cut off has lost its base, which the profiler rounds so that a job's ranks share it.
        self._base_ns = min((file.base_ns for file in self._files if file.base_ns is not None), default=0)
        devices = headers[self._files[0].path].get("deviceProperties")
        self.top: dict[str, Any] = {
            MERGED_KEY: sorted(present),
            "distributedInfo": {"world_size": world},
            "deviceProperties": devices[:1] if isinstance(devices, list) else [],
            "baseTimeNanoseconds": self._base_ns,
        }

    def events(self, progress: streams.Progress | None) -> Iterator[Event]:
        pids: dict[int, dict[str, int]] = {}
        steps: dict[int, int] = dict.fromkeys((file.rank for file in self._files), 0)
        for path, rank, base_ns in self._files:
            own = pids.setdefault(rank, {})
            shift_us = 0 if base_ns is None else (base_ns - self._base_ns) / 1000
            for event in chrome.events(path, self._notes, progress):
                if (process := str(event.get("pid"))) not in own:
                    own[process] = rank * PIDS_PER_RANK + min(len(own), PIDS_PER_RANK - 1)
                    yield chrome.lane_name(own[process], None, f"rank {rank}: {process}")
                event["pid"] = own[process]
                if shift_us and (time_us := chrome.number(event.get("ts"))) is not None:
                    event["ts"] = time_us + shift_us
                for key in ("id", "bind_id"):
                    if isinstance(event.get(key), int):
                        event[key] += rank * _FLOW_IDS_PER_RANK
                if event.get("ph") == "M" and event.get("name") == "process_name":
                    event["args"] = {"name": f"rank {rank}: {chrome.arguments(event).get('name', process)}"}
                elif event.get("ph") == "M" and event.get("name") == "process_sort_index":
                    event["args"] = {"sort_index": own[process]}
                steps[rank] += is_step(event)
                yield event
        if not any(pids.values()):
            raise InputError("no rank has an event" + "".join(f"; {note}" for note in self._notes[:2]))
        most = max(steps.values())
        for count in sorted(set(steps.values()) - {most}):
            short = [str(rank) for rank, own_count in steps.items() if own_count == count]
            self._notes.append(f"only {count} of the {most} steps are on rank {', '.join(short[:MOST_NAMED])}")


def is_step(event: Event) -> bool:
    """The host's span of a step. The device's copy of it is not one."""
    return str(event.get("name")).startswith("ProfilerStep#") and event.get("cat") != "gpu_user_annotation"


def _tail(path: Path) -> str:
    """The profiler writes some keys after its events."""
    last = b""
    with streams.contents(path, []) as stream:
        while block := stream.read(2**20):
            last = (last[-streams.HEAD_BYTES :] + block)[-streams.HEAD_BYTES :]
    return last.decode("utf-8", "replace")
