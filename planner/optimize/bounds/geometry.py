"""What counting alone says about a pipeline's ranks, whatever its layers cost.

The bounds never list splits. They ask of one rank at a time: if it holds n layers, what is the least that it must do
and store? That depends on how the n layers fall into its chunks, and on their kinds. This file answers with the most
favourable case that the rules on splits allow, for every rank and every n at once. The answers depend only on the
schedule and on the order of the layers' kinds, so thousands of layouts share them.

Memory is counted at one moment, the start of the rank's first backward after its warm-up. Any moment gives a lower
bound on the peak, and at this one the most micro-batches are in flight.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.splits import Range, SplitRules, start_ranges
from planner.optimize.balance.stretches import Array, Indices, kinds_before
from simulator.schedules import Shape, stages_by_rank
from simulator.step.in_flight import after_warm_up

# Ranks are first tried with up to this many times their even share of the layers, and a few more. That keeps the arrays
# small, and is nearly always enough.
USUAL_SHARES = 1.5
SPARE_LAYERS = 3
LAST_QUARTER = 3 / 4  # where it starts, as a share of the model's layers


class Geometry(NamedTuple):
    """Arrays by rank have the shape (rank, 1), so that they broadcast against those by (rank, layers held).

    A *layer pass* is one micro-batch's forward through one layer, and a *chunk pass* through one chunk. A pass is *in
    flight*, and its activations are stored, until its backward.
    """

    # Of the whole pipeline.
    layers: Array  # the numbers of layers that a rank is tried with: 0, 1, 2, ...
    most_layers: int  # on any rank
    largest_chunk: int
    smallest_chunk: int  # among those that cannot be empty
    kind_counts: Array  # by kind: its layers in the model
    kind_in_flight: Array  # by kind: its layer passes in flight on all ranks together, at least

    # By rank.
    ranks: Array  # 0, 1, 2, ...
    fewest_layers: Indices  # with the shape (rank,)
    chunk_passes: Array  # in flight
    most_chunk_passes: Array  # in flight for any one chunk
    embedding_passes: Array  # in flight
    head_passes: Array
    has_embedding: Array  # 1 or 0, as are the next three
    has_head: Array
    starts_on_layer: Array  # its first backward is sure to start on a layer
    starts_on_head: Array
    most_skipped: Array  # of the layers that are not counted
    earlier_layers: Array  # before its first chunk, at least
    filled_chunks: Array  # those that cannot be empty

    # By rank and layers held.
    impossible_s: Array  # 0, or infinity for more layers than the rank's chunks can take
    least_in_flight: Array  # layer passes
    most_in_flight: Array
    most_by_kind: Array  # by kind first: at most this many of the layers are of that kind


@lru_cache(maxsize=4096)
def geometry(shape: Shape, kinds: tuple[int, ...], rules: SplitRules, widest: int, skipped: int = 0) -> Geometry:
    """For ranks of up to `widest` layers, in a model whose layers have these `kinds`.

    The model's first `skipped` layers are not counted: they are taken to be free, and stages may be that much smaller.
    """
    whole_sizes = rules.size_ranges(shape, len(kinds))
    # A stage that can start among the skipped layers may hold so many of them, and that many fewer counted ones.
    most_skipped = [max(0, skipped - start.least) for start in start_ranges(whole_sizes, len(kinds))[:-1]]
    sizes = [Range(max(0, size.least - gone), size.most) for size, gone in zip(whole_sizes, most_skipped, strict=True)]
    counted_kinds = sorted(set(kinds[skipped:]))
    kinds = tuple(counted_kinds.index(kind) for kind in kinds[skipped:])
    starts = start_ranges(sizes, len(kinds))

    # These four are by rank and chunk.
    stages = np.array(stages_by_rank(shape.schedule, shape.pp, shape.vpp))
    least, most = np.array(sizes).T[:, stages]
    moments = [after_warm_up(shape, rank) for rank in range(shape.pp)]
    passes = np.array([moment.held for moment in moments], dtype=float)

    last_stage = shape.stages - 1
    first_backward_stages = [own[moment.chunk] for own, moment in zip(stages, moments, strict=True)]
    layers = np.arange(widest + 1.0)
    return Geometry(
        layers=layers,
        most_layers=int(min(len(kinds), most.sum(1).max())),
        largest_chunk=int(most.max()),
        smallest_chunk=min((size.least for size in sizes if size.least), default=0),
        kind_counts=np.bincount(kinds).astype(float),
        kind_in_flight=_kind_in_flight(kinds, starts, stages, passes),
        ranks=_by_rank(range(shape.pp)),
        fewest_layers=np.minimum(least.sum(1), widest),
        chunk_passes=_by_rank(passes.sum(1)),
        most_chunk_passes=_by_rank(passes.max(1)),
        embedding_passes=_by_rank(passes.sum(1, where=stages == 0)),
        head_passes=_by_rank(passes.sum(1, where=stages == last_stage)),
        has_embedding=_by_rank((stages == 0).any(1)),
        has_head=_by_rank((stages == last_stage).any(1)),
        starts_on_layer=_by_rank([sizes[stage].least > 0 and stage < last_stage for stage in first_backward_stages]),
        starts_on_head=_by_rank([stage == last_stage for stage in first_backward_stages]),
        most_skipped=_by_rank(np.minimum(np.array(most_skipped)[stages], most).sum(1).clip(max=skipped)),
        earlier_layers=_by_rank([starts[rank].least for rank in range(shape.pp)]),
        filled_chunks=_by_rank(np.count_nonzero(least, axis=1)),
        impossible_s=np.where(layers <= most.sum(1, keepdims=True), 0, np.inf),
        least_in_flight=_in_flight(passes, least, most, layers, fill_order=np.argsort(passes, kind="stable")),
        most_in_flight=_in_flight(passes, least, most, layers, fill_order=np.argsort(-passes, kind="stable")),
        most_by_kind=_most_by_kind(kinds, sizes, starts, stages, widest),
    )


@lru_cache(maxsize=16)
def opening_layers(kinds: tuple[int, ...]) -> int:
    """The leading layers whose kinds are gone by the model's last quarter, such as a vision tower or dense layers."""
    lasting = set(kinds[int(LAST_QUARTER * len(kinds)) :])
    return next(index for index, kind in enumerate(kinds) if kind in lasting)


def usual_width(layers: int, pp: int) -> int:
    return min(layers, int(USUAL_SHARES * layers / pp) + SPARE_LAYERS)


@lru_cache(maxsize=4096)
def warm_up_shape(shape: Shape) -> Shape:
    """No warm-up is longer than this shape's, so more micro-batches change nothing that is counted here."""
    return shape._replace(micro_batches=min(shape.micro_batches, 2 * shape.pp + 2), pairs_passes=False)


def _by_rank(values: Sequence[float] | NDArray[Any]) -> Array:
    return np.asarray(values, dtype=float)[:, None]


def _in_flight(passes: Array, least: Array, most: Array, layers: Array, fill_order: Indices) -> Array:
    """Layer passes in flight, by rank and layers held.

    Every chunk gets its least number of layers. The others fill the chunks one after another, in `fill_order`. Filling
    the chunks with the fewest passes first gives the least total that any split can have, and the reverse the most.
    """
    ranks = np.arange(len(passes))[:, None]
    room = (most - least)[ranks, fill_order]
    ordered_passes = passes[ranks, fill_order]
    placed_before = least.sum(1, keepdims=True) + room.cumsum(1) - room  # by rank and chunk
    unplaced = np.maximum(layers - placed_before[:, :, None], 0)  # by rank, chunk and layers held
    added = np.minimum(unplaced, room[:, :, None])
    in_flight: Array = (passes * least).sum(1, keepdims=True) + (ordered_passes[:, :, None] * added).sum(1)
    return in_flight


def _most_by_kind(
    kinds: tuple[int, ...], sizes: list[Range], starts: list[Range], stages: Indices, widest: int
) -> Array:
    """By kind, rank and layers held: the most layers that can be of the kind.

    A stage is a window on the model. Slide it over all its possible starts, and take the most of the kind that it ever
    covers. A rank has at most the sum over its stages, and at most all that the model has.
    """
    kind_count = max(kinds) + 1
    layers = np.arange(widest + 1)
    most = np.zeros((kind_count, len(stages), widest + 1))
    if kind_count == 1:
        return most + layers
    before = kinds_before(kinds).T
    first_start, last_start = np.array(starts).T
    shifts = np.arange((last_start - first_start).max() + 1)
    # By stage, start and layers held. A stage with fewer starts than another repeats its last.
    window_starts = np.minimum(first_start[:-1, None] + shifts, last_start[:-1, None])[:, :, None]
    widths = np.minimum(layers, np.array(sizes)[:, 1:])[:, None]
    window_ends = np.minimum(window_starts + widths, last_start[1:, None, None])
    covered = before.take(window_ends, axis=1, mode="clip") - before.take(window_starts, axis=1, mode="clip")
    most += covered.max(axis=2, initial=0)[:, stages].sum(axis=2)
    limited: Array = np.minimum(most, before[:, -1, None, None])
    return limited


def _kind_in_flight(kinds: tuple[int, ...], starts: list[Range], stages: Indices, passes: Array) -> Array:
    if max(kinds) == 0:
        return np.zeros(1)  # only models with several kinds use it
    return np.bincount(kinds, weights=_fewest_passes(len(kinds), starts, stages, passes)).astype(float)


@lru_cache(maxsize=1024)
def passes_by_layer(shape: Shape, layers: int, rules: SplitRules) -> Array:
    """For each of the model's layers, the least that it has in flight."""
    stages = np.array(stages_by_rank(shape.schedule, shape.pp, shape.vpp))
    passes = np.array([after_warm_up(shape, rank).held for rank in range(shape.pp)], dtype=float)
    return _fewest_passes(layers, start_ranges(rules.size_ranges(shape, layers), layers), stages, passes)


def _fewest_passes(layers: int, starts: list[Range], stages: Indices, passes: Array) -> Array:
    """Each layer counts as lying in the stage with the fewest passes in flight, of those that can reach it."""
    first_start, last_start = np.array(starts).T
    places = np.arange(layers)
    reaches = (first_start[stages, None] <= places) & (places < last_start[stages + 1, None])  # by rank, chunk, layer
    fewest = np.where(reaches, passes[:, :, None], np.inf).min(axis=(0, 1))
    return np.where(fewest < np.inf, fewest, 0)
