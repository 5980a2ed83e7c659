"""Megatron's schedules: after a warm-up, one forward and one backward in turn."""

from collections.abc import Iterator
from functools import lru_cache

from simulator.arithmetic import round_up
from simulator.schedules.schedule import BACKWARD, FORWARD, Schedule, Shape, Work


def _order(shape: Shape, rank: int) -> Iterator[Work]:
    count = shape.micro_batches
    warm_up = min(shape.pp - rank - 1, count)  # one forward for each later rank
    for step in range(count + warm_up):
        if step < count:
            yield FORWARD, 0, step
        if step >= warm_up:
            yield BACKWARD, 0, step - warm_up


@lru_cache(maxsize=16)
def _places(pp: int, vpp: int, slots: int) -> list[tuple[int, int]]:
    """For each slot: how many chunks its group has already passed, and its micro-batch. All ranks share the list."""
    return [(slot // pp % vpp, slot // (pp * vpp) * pp + slot % pp) for slot in range(slots)]


def _interleaved_order(shape: Shape, rank: int) -> Iterator[Work]:
    """Groups of pp micro-batches pass through each chunk in turn. A short last group leaves gaps."""
    pp = shape.pp
    vpp = shape.vpp
    slots = round_up(shape.micro_batches, pp) * vpp  # in each direction
    warm_up = min(2 * (pp - rank - 1) + (vpp - 1) * pp + shape.extra_warm_up, slots)
    places = _places(pp, vpp, slots)
    for step in range(slots + warm_up):
        if step < slots:
            passed, micro_batch = places[step]
            if micro_batch < shape.micro_batches:
                yield FORWARD, passed, micro_batch
        if step >= warm_up:
            passed, micro_batch = places[step - warm_up]
            if micro_batch < shape.micro_batches:
                yield BACKWARD, vpp - 1 - passed, micro_batch


PLAIN = Schedule(_order)
INTERLEAVED = Schedule(_interleaved_order, chunks=None)
