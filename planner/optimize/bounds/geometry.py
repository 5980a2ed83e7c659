"""What counting alone says about a pipeline's ranks, whatever its layers cost."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.splits import Freedom, cut_ranges
from simulator.schedules import Shape, stages_by_rank
from simulator.step.pipeline import first_backward

Array = NDArray[np.float64]


class Geometry(NamedTuple):
    """What follows from counting alone. Arrays are by rank, then by the number of layers that it holds."""

    layers: Array  # 0, 1, 2, ...
    possible: Array  # 0, or infinity for more layers than its chunks can take
    fewest: NDArray[np.intp]
    most: int  # layers on any rank
    largest_chunk: int
    ranks: Array
    kind_counts: Array
    most_by_kind: Array  # by kind first: at most this many of its layers are of that kind
    kind_held: Array  # by kind: its layer passes in flight on all ranks together, at least
    in_flight: Array  # layer passes held when its first backward starts, at least
    most_in_flight: Array  # and at most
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
    counts_all: Array  # 1 where the rank can hold no skipped layer


@lru_cache(maxsize=4096)
def geometry(shape: Shape, kinds: tuple[int, ...], freedom: Freedom, width: int, skip: int = 0) -> Geometry:
    """For ranks of up to `width` layers, not counting the model's first `skip`."""
    stages, whole_sizes = shape.stages, freedom.size_ranges(shape, len(kinds))
    skipped = [max(0, skip - start) for start, _ in cut_ranges(whole_sizes, len(kinds))[:-1]]
    sizes = [(max(0, low - some), high) for (low, high), some in zip(whole_sizes, skipped, strict=True)]
    order = sorted(set(kinds[skip:]))
    kinds = tuple(map(order.index, kinds[skip:]))
    total, cuts = len(kinds), cut_ranges(sizes, len(kinds))
    owned = np.array(stages_by_rank(*shape[:3]))
    least, most = np.array(sizes).T[:, owned]
    layers = np.arange(width + 1.0)
    moments = [first_backward(shape, rank) for rank in range(shape.pp)]
    held = np.array([moment.held for moment in moments], dtype=float)
    most_by_kind, kind_held = _kind_limits(kinds, sizes, owned, held, width)
    active = [own[moment.chunk] for own, moment in zip(owned, moments, strict=True)]
    least_inner = min((low for low, _ in sizes if low), default=0)

    def column(values: Sequence[float] | NDArray[Any]) -> Array:
        return np.asarray(values, dtype=float)[:, None]

    return Geometry(
        layers=layers,
        possible=np.where(layers <= most.sum(1, keepdims=True), 0, np.inf),
        fewest=np.minimum(least.sum(1), width),
        most=int(min(total, most.sum(1).max())),
        largest_chunk=int(most.max()),
        ranks=column(range(shape.pp)),
        kind_counts=np.bincount(kinds).astype(float),
        most_by_kind=most_by_kind,
        kind_held=kind_held,
        in_flight=_in_flight(held, least, most, layers, 1),
        most_in_flight=_in_flight(held, least, most, layers, -1),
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
        counts_all=column(~np.array(skipped)[owned].any(1)),
    )


def _in_flight(held: Array, least: Array, most: Array, layers: Array, direction: int) -> Array:
    """Layers beyond each chunk's least go to the chunks with the fewest passes in flight first, or with -1 last."""
    order = np.argsort(direction * held, axis=1, kind="stable")
    room, weight = np.take_along_axis(most - least, order, 1), np.take_along_axis(held, order, 1)
    spare = layers - (least.sum(1, keepdims=True) + room.cumsum(1) - room)[:, :, None]
    total: Array = (held * least).sum(1, keepdims=True) + (weight[:, :, None] * spare.clip(0, room[:, :, None])).sum(1)
    return total


def _kind_limits(
    kinds: tuple[int, ...], sizes: list[tuple[int, int]], owned: NDArray[np.intp], held: Array, width: int
) -> tuple[Array, Array]:
    """`most_by_kind` and `kind_held`, from the stretch of the model that each stage may cover."""
    count, layers = max(kinds) + 1, np.arange(width + 1)
    most, least_held = np.zeros((count, len(owned), width + 1)), np.full(len(kinds), np.inf)
    if count == 1:
        return most + layers, np.zeros(1)
    cuts = cut_ranges(sizes, len(kinds))
    before = np.cumsum(np.array([-1, *kinds]) == np.arange(count)[:, None], axis=1)
    for (rank, chunk), stage in np.ndenumerate(owned):
        (first, last), end = cuts[stage], cuts[stage + 1][1]
        starts = np.arange(first, last + 1)[:, None]
        ends = np.minimum(starts + np.minimum(layers, sizes[stage][1]), end)
        most[:, rank] += (before[:, ends] - before[:, starts]).max(1, initial=0)
        least_held[first:end] = np.minimum(least_held[first:end], held[rank, chunk])
    return np.minimum(most, before[:, -1, None, None]), np.bincount(
        kinds, np.where(least_held < np.inf, least_held, 0)
    ).astype(float)
