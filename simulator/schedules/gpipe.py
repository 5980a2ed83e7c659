"""GPipe: every forward, then every backward."""

from collections.abc import Iterator

from simulator.schedules.schedule import BACKWARD, FORWARD, Schedule, Shape, Work


def _order(shape: Shape, rank: int) -> Iterator[Work]:
    for direction in (FORWARD, BACKWARD):
        for micro_batch in range(shape.micro_batches):
            yield direction, 0, micro_batch


GPIPE = Schedule(_order, ramp=None)
