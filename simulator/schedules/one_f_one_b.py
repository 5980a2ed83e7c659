"""Megatron's schedules: after a warm-up, one forward and one backward in turn."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

from simulator.schedules.schedule import BACKWARD, FORWARD, Schedule, Shape, Work

Passes = list[Work | None]  # None is a gap that a short last group leaves


def _order(shape: Shape, rank: int) -> Iterator[Work]:
    forwards, backwards = _passes(shape.micro_batches, group=1, vpp=1)
    return _in_turn(forwards, backwards, warm_up=shape.pp - rank - 1)  # one forward for each later rank


def _interleaved_order(shape: Shape, rank: int) -> Iterator[Work]:
    forwards, backwards = _passes(shape.micro_batches, group=shape.pp, vpp=shape.vpp)
    return _in_turn(forwards, backwards, interleaved_warm_up(shape, rank))


def interleaved_warm_up(shape: Shape, rank: int) -> int:
    """The forwards that a rank runs before forwards and backwards take turns."""
    return 2 * (shape.pp - rank - 1) + (shape.vpp - 1) * shape.pp + shape.extra_warm_up


@lru_cache(maxsize=16)
def _passes(micro_batches: int, *, group: int, vpp: int) -> tuple[Passes, Passes]:
    """The forwards and the backwards, which all ranks share. Groups of micro-batches go through each chunk in turn."""
    forwards: Passes = []
    backwards: Passes = []
    for first in range(0, micro_batches, group):
        members = range(first, min(first + group, micro_batches))
        gaps = [None] * (group - len(members))
        for chunk in range(vpp):
            forwards += [(FORWARD, chunk, micro_batch) for micro_batch in members] + gaps
            backwards += [(BACKWARD, vpp - 1 - chunk, micro_batch) for micro_batch in members] + gaps
    return forwards, backwards


def _in_turn(forwards: Passes, backwards: Passes, warm_up: int) -> Iterator[Work]:
    pairs = max(0, len(forwards) - warm_up)
    steady = chain.from_iterable(zip(islice(forwards, warm_up, None), backwards, strict=False))
    return filter(None, chain(islice(forwards, warm_up), steady, islice(backwards, pairs, None)))


PLAIN = Schedule(_order)
INTERLEAVED = Schedule(_interleaved_order, chunks=None)
