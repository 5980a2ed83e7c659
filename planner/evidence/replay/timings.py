"""The file that `planner replay --execute` writes and `planner calibrate` reads."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from planner.evidence.drivers import shipped_device
from planner.evidence.records import CollectiveTiming, Evidence
from simulator.layers.op import CollectiveKind
from simulator.spec import Record
from simulator.spec.record import NonNegative, Numeric, Positive, Ranks

KEY = "replay_timings"


class SavedTiming(Record):
    kind: CollectiveKind
    ranks: Ranks
    nodes: Ranks
    size_bytes: Annotated[int, Field(ge=1, le=2**60), Numeric]
    time_s: Positive


class Timings(Record):
    replay_timings: Annotated[Literal[1], Numeric] = Field(default=1, description="The format's version")
    backend: str
    device: str = Field(description="As the driver names it")
    world_size: Ranks
    calls: Annotated[int, Field(ge=0), Numeric] = Field(description="Reissued by all ranks together")
    replay_s: NonNegative = Field(description="All the calls in their logged order, on the slowest rank")
    collectives: tuple[SavedTiming, ...] = Field(description="Each kind and size again, on its own")


def as_evidence(path: Path, data: object) -> Evidence:
    timings = Timings.parse(data)
    collectives = [CollectiveTiming(**timing.to_dict()) for timing in timings.collectives]
    notes = [f"{path}: timed with gloo on CPUs, which says little of a GPU network"] * (timings.backend == "gloo")
    return Evidence(collectives=collectives, device=shipped_device(timings.device), notes=notes)
