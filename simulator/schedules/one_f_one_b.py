"""Megatron's schedules: after a warm-up, one forward and one backward in turn."""

from collections.abc import Iterator

from simulator.schedules.schedule import BACKWARD, FORWARD, Schedule, Shape, Work


def _order(shape: Shape, rank: int) -> Iterator[Work]:
    count, warm_up = shape.micro_batches, min(shape.pp - rank - 1, shape.micro_batches)
    for step in range(count + warm_up):
        if step < count:
            yield FORWARD, 0, step
        if step >= warm_up:
            yield BACKWARD, 0, step - warm_up


def _interleaved_order(shape: Shape, rank: int) -> Iterator[Work]:
    """Groups of pp micro-batches pass through each chunk in turn. A short last group leaves gaps."""
    pp, vpp, count = shape.pp, shape.vpp, shape.micro_batches
    slots = -(-count // pp) * pp * vpp
    warm_up = min(2 * (pp - rank - 1) + (vpp - 1) * pp + shape.extra_warm_up, slots)
    for step in range(slots + warm_up):
        if (micro_batch := step // (pp * vpp) * pp + step % pp) < count:
            yield FORWARD, step // pp % vpp, micro_batch
        back = step - warm_up
        if back >= 0 and (micro_batch := back // (pp * vpp) * pp + back % pp) < count:
            yield BACKWARD, vpp - 1 - back // pp % vpp, micro_batch


PLAIN = Schedule(_order)
INTERLEAVED = Schedule(_interleaved_order, chunks=None)
