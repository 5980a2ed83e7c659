"""What a real trace says of each rank's steps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Where two of these overlap, the time counts for the earlier one.
ACTIVITIES = ("forward", "backward", "optimizer", "communication")


class TimeSpan(NamedTuple):
    start_s: float
    end_s: float
    activity: str
    name: str


@dataclass
class MeasuredRank:
    name: str
    number: int  # the global rank in a profiler's trace; D x PP + P in a Megatron trace
    pipeline_rank: int | None = None  # if the trace says
    busy_s: dict[int, dict[str, float]] = field(default_factory=dict)  # by step, then by activity
    # The time of each pass, by step, then by (activity, chunk). Chunk None stands for all of them.
    passes_s: dict[int, dict[tuple[str, int | None], Sequence[float]]] = field(default_factory=dict)
    forward_passes: int = 0  # in a step
    shown: list[TimeSpan] = field(default_factory=list)  # one step, from its start


@dataclass
class Measurement:
    format: str  # megatron or profiler
    ranks: list[MeasuredRank]
    steps_s: dict[int, float]  # the steps after the warm-up that every rank has
    world_size: int | None = None
    device: str | None = None  # a shipped device, if the trace names one
    notes: list[str] = field(default_factory=list)


def busy_times(spans: Iterable[TimeSpan]) -> dict[str, float]:
    """The time of each activity, with no moment counted twice."""
    edges = sorted(edge for s in spans for edge in ((s.start_s, 1, s.activity), (s.end_s, -1, s.activity)))
    running = dict.fromkeys(ACTIVITIES, 0)
    totals = dict.fromkeys(ACTIVITIES, 0.0)
    before_s = 0.0
    for time_s, change, activity in edges:
        if first := _first(running):
            totals[first] += time_s - before_s
        running[activity] += change
        before_s = time_s
    return totals


def _first(running: Mapping[str, int]) -> str | None:
    return next((activity for activity, count in running.items() if count > 0), None)
