"""A rank's allocations over a step, in order."""

from collections.abc import Iterator
from typing import NamedTuple

from simulator.schedules import FORWARD
from simulator.timeline.script import MemoryChange
from simulator.timeline.step import StagePass, Timeline


class Placed(NamedTuple):
    """Changes whose times count from `start_s`."""

    start_s: float
    changes: list[MemoryChange]
    work: StagePass | None  # None in the optimizer step
    layer: str  # empty for a whole stage


def allocations(timeline: Timeline, rank: int, detailed: int) -> Iterator[Placed]:
    """The first `detailed` micro-batches operator by operator, and the others as one block a stage."""
    for work in timeline.works(rank):
        if work.micro_batch < detailed:
            for offset_s, layer, script in timeline.scenes[work.direction][work.stage]:
                yield Placed(work.start_s + offset_s, script.changes, work, layer)
            continue
        kept, workspace, op = timeline.outlines[work.direction][work.stage]
        time_s = work.end_s - work.start_s
        changes = [MemoryChange(0, workspace, "temporary", 0, op), MemoryChange(time_s, -workspace, "temporary", 0, op)]
        changes.append(MemoryChange(time_s, kept, "saved", 0, "stage"))
        yield Placed(work.start_s, [change for change in changes if change.size_bytes], work, "")
    yield Placed(0, timeline.around(rank).changes, None, "")


def curve(timeline: Timeline, rank: int) -> list[tuple[float, int]]:
    """Allocated bytes over time, to be joined by straight lines. It passes through the rank's peak."""
    held = sum(timeline.static_bytes(rank).values())
    points = [(0.0, held)]
    for work in timeline.works(rank):
        kept, workspace, _ = timeline.outlines[work.direction][work.stage]
        points.append((work.start_s, held))
        if work.direction != FORWARD and workspace:
            points.append((work.start_s, held + workspace))
        held += kept
        points.append((work.end_s, held))
    for change in timeline.around(rank).changes:
        points += (change.at_s, held), (change.at_s, held + change.size_bytes)
        held += change.size_bytes
    return [*points, (timeline.step_s, held)]
