"""What a file of measurements ends in, whatever its format."""

from dataclasses import dataclass, field
from typing import NamedTuple

from planner.plan import Plan
from simulator.layers.op import CollectiveKind


class CollectiveTiming(NamedTuple):
    kind: CollectiveKind
    ranks: int
    nodes: int
    size_bytes: int  # as nccl-tests counts it: the whole tensor
    time_s: float


@dataclass
class Evidence:
    # Complete plans. `measured` is a dict with any of oom, step_time_s, peak_allocated_gib and peak_reserved_gib.
    runs: list[Plan] = field(default_factory=list)
    collectives: list[CollectiveTiming] = field(default_factory=list)
    device: str | None = None  # a shipped device, if the file names one
    skipped_lines: int = 0  # those that looked like evidence, but could not be used
    notes: list[str] = field(default_factory=list)
