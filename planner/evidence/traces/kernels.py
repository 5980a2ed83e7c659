"""Measures a PyTorch profiler trace: each kernel counts for the phase in which the host launched it."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from planner.evidence.drivers import shipped_device
from planner.evidence.traces import chrome, profiler
from planner.evidence.traces.measurement import MeasuredRank, Measurement, TimeSpan, busy_times
from simulator.errors import InputError

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_COLLECTIVES = ("nccl", "rccl", "msccl", "void nccl", "void rccl", "void deep_ep::")
SHOWN_GAP_S = 1e-4  # in the comparison's timeline, kernels of one activity this close become one slice


class _Rank:
    """Flat arrays of numbers, since a trace holds millions of kernels."""

    def __init__(self) -> None:
        self.kernels = array("d")  # start, end, correlation, is a collective
        self.launches = array("d")  # correlation, time
        self.phases = {"backward": array("d"), "optimizer": array("d")}  # start, end
        self.steps: dict[int, tuple[float, float]] = {}

    def add(self, event: chrome.Event, start_s: float, end_s: float) -> None:
        category = str(event.get("cat")).lower()
        name = str(event.get("name"))
        if category in _DEVICE_WORK or category in _LAUNCHES:
            correlation = chrome.number(chrome.arguments(event).get("correlation")) or -1
            if category in _LAUNCHES:
                self.launches.extend((correlation, start_s))
            else:
                self.kernels.extend((start_s, end_s, correlation, name.startswith(_COLLECTIVES)))
        elif name.startswith("autograd::engine::evaluate_function"):
            self.phases["backward"].extend((start_s, end_s))
        elif name.startswith("Optimizer.") and category != "gpu_user_annotation":
            self.phases["optimizer"].extend((start_s, end_s))
        elif profiler.is_step(event) and (number := chrome.index(name.partition("#")[2])) is not None:
            self.steps[number] = start_s, end_s

    def spans(self) -> Iterator[TimeSpan]:
        launched = dict(zip(self.launches[::2], self.launches[1::2], strict=True))
        phases = {activity: _edges(times) for activity, times in self.phases.items()}
        for start_s, end_s, correlation, is_collective in zip(*(self.kernels[n::4] for n in range(4)), strict=True):
            launch_s = launched.get(correlation, start_s) if correlation >= 0 else start_s
            phase = next((name for name, edges in phases.items() if bisect_right(edges, launch_s) % 2), "forward")
            activity = "communication" if is_collective else phase
            yield TimeSpan(start_s, end_s, activity, activity)

    def by_step(self) -> dict[int, list[TimeSpan]]:
        """The device's work within each of the host's steps, from the step's start."""
        windows = sorted((start_s, end_s, number) for number, (start_s, end_s) in self.steps.items())
        starts = [window[0] for window in windows]
        found: dict[int, list[TimeSpan]] = {number: [] for number in self.steps}
        for span in self.spans():
            first = max(0, bisect_right(starts, span.start_s) - 1)
            last = bisect_right(starts, span.end_s)
            for begin_s, end_s, number in windows[first:last]:
                low = max(span.start_s, begin_s) - begin_s
                high = min(span.end_s, end_s) - begin_s
                if high > low:
                    found[number].append(TimeSpan(low, high, span.activity, span.name))
        return found


def _edges(times: "array[float]", gap_s: float = 0) -> list[float]:
    """The union of the intervals, as start, end, start, end and so on."""
    edges: list[float] = []
    for start_s, end_s in sorted(zip(times[::2], times[1::2], strict=True)):
        if edges and start_s <= edges[-1] + gap_s:
            edges[-1] = max(edges[-1], end_s)
        else:
            edges += start_s, end_s
    return edges


def _coarse(spans: list[TimeSpan]) -> list[TimeSpan]:
    times: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for span in spans:
        times[span.activity].extend(span[:2])
    edges = {activity: _edges(own, SHOWN_GAP_S) for activity, own in times.items()}
    return [TimeSpan(own[n], own[n + 1], name, name) for name, own in edges.items() for n in range(0, len(own), 2)]


def measure(events: Iterable[chrome.Event], top: dict[str, Any], notes: list[str]) -> Measurement:
    """For a trace that `trace merge` wrote, whose keys ahead of the events are `top`."""
    ranks: dict[int, _Rank] = defaultdict(_Rank)
    skipped, origin_us = 0, None  # seconds since 1970 would leave a float too few digits for a kernel
    for event in events:
        if event.get("ph") == "X":
            pid = chrome.index(event.get("pid"))
            start_us = chrome.number(event.get("ts"))
            length_us = chrome.number(event.get("dur"))
            if pid is not None and start_us is not None and length_us is not None and length_us >= 0:
                origin_us = start_us if origin_us is None else origin_us
                start_s = (start_us - origin_us) / 1e6
                ranks[pid // profiler.PIDS_PER_RANK].add(event, start_s, start_s + length_us / 1e6)
            else:
                skipped += 1
    if skipped:
        notes.append(f"skipped {skipped:,} events that lack a time or a duration")
    if idle := [number for number, rank in ranks.items() if not (rank.steps and rank.kernels)]:
        notes.append(f"left out for want of steps or kernels: rank {', '.join(map(str, sorted(idle)[:16]))}")
    stepped = {number: rank for number, rank in sorted(ranks.items()) if number not in idle}
    common = sorted(set.intersection(*(set(rank.steps) for rank in stepped.values()))) if stepped else []
    if not common:
        raise InputError(
            "holds no ProfilerStep with device kernels that all its ranks share; "
            "profile CPU and CUDA activity, and call the profiler's step() after each training step"
        )
    results = []
    for number, rank in stepped.items():
        spans = rank.by_step()
        busy_s = {step: busy_times(spans[step]) for step in common}
        results.append(MeasuredRank(f"rank {number}", number, busy_s=busy_s, shown=_coarse(spans[common[-1]])))
    if not any(rank.phases["backward"] for rank in stepped.values()):
        notes.append("the trace has no autograd events, so every kernel counts as forward")
    steps_s = {step: max(rank.steps[step][1] - rank.steps[step][0] for rank in stepped.values()) for step in common}
    info = top.get("distributedInfo")
    devices = top.get("deviceProperties")
    world_size = chrome.index(info.get("world_size")) if isinstance(info, dict) else None
    device = devices[0] if isinstance(devices, list) and devices and isinstance(devices[0], dict) else {}
    shipped = shipped_device(str(device.get("name")), chrome.number(device.get("totalGlobalMem")))
    return Measurement("profiler", results, steps_s, world_size, shipped, notes)
