"""What a dry run hands back to the planner's own process."""

from typing import NamedTuple

from pydantic import BaseModel

REFUSED = 3  # the worker's exit status when its result file holds a reason, and no trace


class Event(NamedTuple):
    """One request to the device's allocator."""

    storage: int  # numbers the tensor's memory, so that a release can be matched with its request
    size_bytes: int  # 0 releases it
    stream: int


class Alive(BaseModel):
    """Tensors of one origin and shape that exist at the peak."""

    phase: str  # in which they were made: set-up, forward, backward or optimizer
    origin: str  # the innermost module's class, if any, and the operator
    shape: str
    count: int
    size_bytes: int  # of all together


class Trace(BaseModel):
    """Two steps of one rank."""

    events: list[Event]
    peak_phase: str
    alive: list[Alive]  # largest first
    stand_ins: list[str]  # what could not run on a CPU, and was replaced by code that allocates alike
