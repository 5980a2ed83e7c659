"""How many micro-batches each chunk of a rank holds, at the moments when the rank's memory may peak.

Memory grows with each forward and shrinks with each backward, so it peaks as some backward starts. Which one depends
on what the chunks save. These moments depend only on the schedule, so they serve every split of the layers.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from operator import le
from typing import NamedTuple

from simulator.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHT, Shape
from simulator.step.pipeline import shortened

# Enough periods for the warm-up and one whole period after it. Interleaving warms up for twice as long.
PLAIN_PERIODS = 2
INTERLEAVED_PERIODS = 3

Counts = tuple[int, ...]  # micro-batches in flight, for each chunk
# The same as the digits of one integer, which is many times quicker to copy, subtract and compare than a tuple.
Packed = int
COUNT_BITS = 24  # a count is at most 2**20, so no digit of a difference runs into the next
COUNT_MASK = 2**COUNT_BITS - 1


class Moment(NamedTuple):
    held: Counts
    chunk: int | None  # the one whose backward starts; None if it is a weight gradient that does


def peak_moments(shape: Shape) -> tuple[tuple[Moment, ...], ...]:
    """For each rank, the moments among which its memory peaks, whatever the stages hold."""
    periods = INTERLEAVED_PERIODS if shape.vpp > 1 else PLAIN_PERIODS
    return _moments_by_rank(shortened(shape._replace(pairs_passes=False), periods))


@lru_cache(maxsize=1024)
def _moments_by_rank(shape: Shape) -> tuple[tuple[Moment, ...], ...]:
    return tuple(_moments(shape, rank) for rank in range(shape.pp))


def _moments(shape: Shape, rank: int) -> tuple[Moment, ...]:
    schedule = SCHEDULES[shape.schedule]
    freeing_direction = WEIGHT if schedule.splits_backward else BACKWARD
    one_more = [1 << COUNT_BITS * chunk for chunk in range(shape.vpp)]
    held: Packed = 0
    seen_by_chunk: defaultdict[int | None, list[Packed]] = defaultdict(list)
    for direction, chunk, _ in schedule.order(shape, rank):
        if direction == FORWARD:
            held += one_more[chunk]
            continue
        seen_by_chunk[chunk if direction == BACKWARD else None].append(held)
        if direction == freeing_direction:
            held -= one_more[chunk]
    return tuple(
        Moment(counts, chunk) for chunk, seen in seen_by_chunk.items() for counts in _extremes(seen, shape.vpp)
    )


def _unpacked(packed: Packed, chunks: int) -> Counts:
    return tuple([packed >> shift & COUNT_MASK for shift in range(0, COUNT_BITS * chunks, COUNT_BITS)])


def _extremes(history: list[Packed], chunks: int) -> list[Counts]:
    """Of counts in the order of time, those at which some weighted sum of them could be the largest.

    Counts that lie midway between their neighbours cannot be, and neither can counts that others exceed in every chunk.
    """
    if chunks == 1:
        return [(max(history),)]
    history = [packed for packed, _ in groupby(history)]  # a steady state repeats itself
    with_neighbours = zip(history, history[1:], history[2:], strict=False)
    bends = [middle for before, middle, after in with_neighbours if middle - before != after - middle]
    turns = [_unpacked(packed, chunks) for packed in {history[0], *bends, history[-1]}]

    kept: list[Counts] = []
    for counts in sorted(turns, key=lambda some: (-sum(some), some)):
        if not any(all(map(le, counts, other)) for other in kept):
            kept.append(counts)
    return kept


@lru_cache(maxsize=65536)
def first_backward(shape: Shape, rank: int) -> Moment:
    """The end of a rank's warm-up: one of its moments, and a cheap one to find."""
    held = [0] * shape.vpp
    for direction, chunk, _ in SCHEDULES[shape.schedule].order(shape, rank):
        if direction != FORWARD:
            break
        held[chunk] += 1
    return Moment(tuple(held), chunk)


def after_warm_up(shape: Shape, rank: int) -> Moment:
    """`first_backward`, or a fuller moment if the rank's one chunk goes on to pile up weight gradients."""
    if shape.vpp == 1 and SCHEDULES[shape.schedule].splits_backward:
        return next(moment for moment in peak_moments(shape)[rank] if moment.chunk is not None)
    return first_backward(shape, rank)
