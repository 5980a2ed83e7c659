"""A bound on a deep 1F1B pipeline from the loops in its steady state, and a split that comes near it.

The problem. A stage cannot start a forward until an earlier micro-batch's backward has come back. So the critical path
may loop through any run of consecutive stages: forward down the run, and backward up it. A loop through n stages takes
their work and the transfers between them, and advances by n micro-batches. Heavy stages side by side are thus slower
than each alone. With dozens of stages there are countless ways to space them out, and CP-SAT needs minutes to learn
their loops one path at a time.

The method. A path that loops through the n stages up to some stage is that stage's own path, with the loop in place of
n of its micro-batches, as often as that goes. To ask whether a split can beat a time, go through the stages in order.
For each position at which a stage may start, keep the least work that the last 1, 2, 3, ... stages can have had. Allow
a stretch only if every loop that ends in it is then short enough. Bisection finds the time at which no route is left.

Why it is right. Each of those least sums may come from another route, so more splits are allowed than can be that fast.
Little is lost: the route whose stages end latest has the least sums all at once, and that is the one returned.
"""

import math
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array, Indices
from simulator.cost.table import Table

RESOLUTION = 0.001  # of the bisection


class Loops(NamedTuple):
    bound_s: float  # no split is faster
    lengths: Indices | None  # by stage, of a split that comes near it; None if none is below the ceiling
    passes: int  # through the stages


def least_with_loops(
    table: Table, own_s: Array, load_s: Array, way_s: Array, floor_s: float, ceiling_s: float
) -> Loops:
    """`own_s` is each stage's own path by stage, start and length, and `load_s` its work on one micro-batch.

    `way_s` is the part of that path in the earlier stages, by stage and start. No split is faster than `floor_s`.
    The ceiling may be infinite.
    """
    found = _route_below(table, own_s, load_s, way_s, ceiling_s)
    if found is None:
        return Loops(ceiling_s, None, passes=1)
    lengths, reached_s = found
    passes = 1
    while reached_s > (1 + RESOLUTION) * floor_s:
        middle_s = (floor_s + reached_s) / 2
        passes += 1
        if found := _route_below(table, own_s, load_s, way_s, middle_s):
            lengths, reached_s = found
        else:
            floor_s = middle_s
    return Loops(float(floor_s), lengths, passes)


def _route_below(
    table: Table, own_s: Array, load_s: Array, way_s: Array, ceiling_s: float
) -> tuple[Indices, float] | None:
    """The stages' lengths, and the highest bound that the route has met. None if no route stays below the ceiling."""
    shape = table.shape
    positions = own_s.shape[1]
    hops_s = (*table.hops_s, 0)
    starts = np.zeros(1, dtype=np.intp)
    recent_s = np.zeros((1, 1))  # by start and n - 1: the least work and transfers of so many stages before it
    steps = []
    for stage in range(shape.pp):
        parent, length = np.nonzero(own_s[stage, starts] < ceiling_s)
        start = starts[parent]
        work_s = load_s[stage, start, length][:, None]
        earlier_stages = np.arange(stage + 1)
        steady_micro_batches = max(0, shape.micro_batches - (shape.pp - stage))
        repeats = steady_micro_batches // (earlier_stages + 1)
        loops_s = (repeats * (recent_s[parent] - earlier_stages * work_s)).max(axis=1)
        longer_way_s = recent_s[parent, stage] - way_s[stage, start]  # by what the earlier stages must recompute
        bound_s = own_s[stage, start, length] + loops_s + longer_way_s

        end = start + length
        later_stages = shape.pp - 1 - stage  # each needs a position
        kept = np.flatnonzero((bound_s < ceiling_s) & (end + later_stages <= positions))
        if not len(kept):
            return None
        kept = kept[np.lexsort((length[kept], end[kept]))]  # for each end, the shortest stretch comes first
        starts, firsts = np.unique(end[kept], return_index=True)
        with_this_s = recent_s[parent[kept]] + work_s[kept] + 2 * hops_s[stage]
        recent_s = np.hstack([np.zeros((len(starts), 1)), np.minimum.reduceat(with_this_s, firsts)])
        chosen = kept[firsts]
        steps.append((parent[chosen], length[chosen], bound_s[chosen]))
    if starts[-1] != positions:
        return None

    lengths = np.empty(shape.pp, dtype=np.intp)
    highest_s = -math.inf
    place = len(starts) - 1
    for stage, (parents, own_lengths, bounds_s) in reversed(list(enumerate(steps))):
        lengths[stage] = own_lengths[place]
        highest_s = max(highest_s, float(bounds_s[place]))
        place = parents[place]
    return lengths, highest_s
