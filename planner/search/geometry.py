"""What counting alone says about a pipeline's ranks, whatever its layers cost."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.search.splits import Freedom, cut_ranges
from simulator.pipeline import first_backward
from simulator.schedules import Shape, stages_by_rank

Array = NDArray[np.float64]


class Geometry(NamedTuple):
    """What follows from counting alone. Arrays are by rank, then by the number of layers that it holds."""

    layers: Array  # 0, 1, 2, ...
    possible: Array  # 0, or infinity for more layers than its chunks can take
    fewest: NDArray[np.intp]
    most: int  # layers on any rank
    largest_chunk: int
    odd_layers: Array  # at most this many are not of the commonest kind
    in_flight: Array  # layer passes held when its first backward starts, at least
    held: Array  # chunk passes held then
    most_held: Array  # of any one chunk
    first_held: Array  # of the first stage
    last_held: Array  # and of the last
    has_first: Array
    has_last: Array
    workspace_counts: Array  # 1 where that backward is sure to start on a layer
    head_runs: Array  # 1 where it starts on the head
    earlier_layers: Array  # on the way to it, at least
    sure_chunks: Array  # that have at least `least_inner` layers
    least_inner: int


@lru_cache(maxsize=4096)
def geometry(shape: Shape, kinds: tuple[int, ...], freedom: Freedom, width: int) -> Geometry:
    """For ranks of up to `width` layers."""
    total, stages = len(kinds), shape.stages
    sizes = freedom.size_ranges(shape, total)
    cuts = cut_ranges(sizes, total)
    owned = np.array(stages_by_rank(*shape[:3]))
    least, most = np.array(sizes).T[:, owned]
    layers = np.arange(width + 1.0)
    moments = [first_backward(shape, rank) for rank in range(shape.pp)]
    held = np.array([moment.held for moment in moments], dtype=float)
    # The cheapest way to hold n layers fills the chunks with the fewest passes in flight first.
    order = np.argsort(held, axis=1, kind="stable")
    room, weight = np.take_along_axis(most - least, order, 1), np.take_along_axis(held, order, 1)
    spare = layers[None, None, :] - (least.sum(1, keepdims=True) + room.cumsum(1) - room)[:, :, None]
    in_flight = (held * least).sum(1, keepdims=True) + (weight[:, :, None] * spare.clip(0, room[:, :, None])).sum(1)
    odd = np.concatenate([[0], np.cumsum(np.array(kinds) != max(sorted(set(kinds)), key=kinds.count))])
    odd_layers = np.zeros((shape.pp, width + 1))
    for stage in range(stages) if odd[-1] else ():
        starts = np.arange(cuts[stage][0], cuts[stage][1] + 1)[:, None]
        ends = np.minimum(starts + np.minimum(layers.astype(int), sizes[stage][1]), cuts[stage + 1][1])
        odd_layers[np.nonzero(owned == stage)[0][0]] += (odd[ends] - odd[starts]).max(0, initial=0)
    active = [own[moment.chunk] for own, moment in zip(owned, moments, strict=True)]
    least_inner = min((low for low, _ in sizes if low), default=0)

    def column(values: Sequence[float] | Array) -> Array:
        return np.asarray(values, dtype=float)[:, None]

    return Geometry(
        layers=layers,
        possible=np.where(layers <= most.sum(1, keepdims=True), 0, np.inf),
        fewest=np.minimum(least.sum(1), width),
        most=int(min(total, most.sum(1).max())),
        largest_chunk=int(most.max()),
        odd_layers=np.minimum(odd_layers, np.minimum(layers, odd[-1])),
        in_flight=in_flight,
        held=column(held.sum(1)),
        most_held=column(held.max(1)),
        first_held=column((held * (owned == 0)).sum(1)),
        last_held=column((held * (owned == stages - 1)).sum(1)),
        has_first=column((owned == 0).any(1)),
        has_last=column((owned == stages - 1).any(1)),
        workspace_counts=column([sizes[stage][0] > 0 and stage < stages - 1 for stage in active]),
        head_runs=column([stage == stages - 1 for stage in active]),
        earlier_layers=column([cuts[rank][0] for rank in range(shape.pp)]),
        sure_chunks=column((least > 0).sum(1)),
        least_inner=least_inner,
    )
