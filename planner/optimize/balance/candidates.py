"""Lists the splits of a layout that might beat a given time. Each is a row with the length of every stage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.loops import least_with_loops
from planner.optimize.balance.splits import Range
from planner.optimize.balance.stretch_bounds import stretch_bounds_s, way_there_s
from planner.optimize.balance.stretches import Array, Indices, Stretches
from simulator.cost.table import Table

MOST_CELLS = 500_000  # splits x stages in one list; beyond this, CP-SAT is the faster way
BOUND_RESOLUTION = 0.005  # in choosing among too many splits, bounds this close count as equal
SAMPLE = 64  # splits that are listed when there are too many to list them all


class Candidates(NamedTuple):
    lengths: Indices  # by split and stage
    unlisted_bound_s: float = math.inf  # no split that was left out for want of room is faster
    cells_tried: int = 0  # stretches, for each stage and each pass through them


def single_chunks(
    table: Table,
    stretches: Stretches,
    limits_bytes: Sequence[float],
    sizes: Sequence[Range],
    *,
    recomputes: bool,
    ceiling_s: float,
) -> Candidates:
    """The splits with one stage a rank in which every stage fits, and is by itself fast enough for the ceiling.

    There are astronomically many splits, but a stage's memory and its own work depend only on its stretch. So each
    stretch gets a bound, and a split is a route through the row of layers, one allowed stretch for each stage. A pass
    from the last stage to the first counts the routes from each position, and finds the least bound that they can have.
    A pass forwards then extends only the routes that can be completed. If there are too many, it keeps those with the
    lowest bounds, and of those the most even. For 1F1B, `loops.py` then finds a better one.
    """
    bounds_s = stretch_bounds_s(table, stretches, limits_bytes, sizes, recomputes=recomputes)
    bounds_s[bounds_s >= ceiling_s] = np.inf
    stages, positions, lengths = bounds_s.shape
    nothing = Candidates(np.zeros((0, stages), dtype=np.intp), cells_tried=bounds_s.size)
    if np.isinf(bounds_s).all(axis=(1, 2)).any():  # some stage can be no stretch at all
        return nothing
    nowhere = positions + 1
    ends = np.minimum(np.arange(positions)[:, None] + np.arange(lengths), nowhere)
    unevenness = _unevenness(stretches, stages)

    # By stage and start: the best that this stage and the later ones can do.
    routes = np.zeros((stages + 1, nowhere + 1))
    least_s = np.full_like(routes, np.inf)
    least_uneven = np.full_like(routes, np.inf)
    routes[stages, positions] = 1
    least_s[stages, positions] = 0
    least_uneven[stages, positions] = 0
    for stage in reversed(range(stages)):
        allowed = bounds_s[stage] < np.inf
        routes[stage, :positions] = routes[stage + 1, ends].sum(1, where=allowed)
        least_s[stage, :positions] = np.maximum(bounds_s[stage], least_s[stage + 1, ends]).min(1)
        onward = unevenness[stage] + least_uneven[stage + 1, ends]
        least_uneven[stage, :positions] = onward.min(1, where=allowed, initial=np.inf)
    if routes[0, 0] == 0:
        return nothing

    most_routes = math.inf if routes[0, 0] * stages <= MOST_CELLS else SAMPLE
    if most_routes < math.inf and table.shape.schedule == "1f1b":
        completable_s = np.where(routes[1:, ends] > 0, bounds_s, np.inf)
        load_s = np.broadcast_to(stretches.load_s, bounds_s.shape)
        way_s = way_there_s(table, recomputes=recomputes)
        loops = least_with_loops(table, completable_s, load_s, way_s, least_s[0, 0], ceiling_s)
        if loops.lengths is None:
            return nothing
        return Candidates(loops.lengths[None], loops.bound_s, (1 + loops.passes) * bounds_s.size)

    unlisted_bound_s = math.inf
    position = np.zeros(1, dtype=np.intp)
    bound_s = np.zeros(1)
    uneven = np.zeros(1)
    steps = []  # by stage: each route's predecessor, and its stage's length
    for stage in range(stages):
        reach_s = np.maximum(bounds_s[stage], least_s[stage + 1, ends])
        parent, length = np.nonzero((reach_s < np.inf)[position])
        start = position[parent]
        position = start + length
        if most_routes < math.inf:
            bound_s = np.maximum(bound_s[parent], reach_s[start, length])
            uneven = uneven[parent] + unevenness[stage, start, length]
            rough_bound = np.floor((bound_s / least_s[0, 0] - 1) / BOUND_RESOLUTION)
            order = np.lexsort((uneven + least_uneven[stage + 1, position], rough_bound))
            unlisted_bound_s = min(unlisted_bound_s, bound_s[order[SAMPLE:]].min(initial=math.inf))
            kept = order[:SAMPLE]
            parent, length, position = parent[kept], length[kept], position[kept]
            bound_s = bound_s[kept]
            uneven = uneven[kept]
        steps.append((parent, length))
    return Candidates(_traced_back(steps), unlisted_bound_s, bounds_s.size)


def _unevenness(stretches: Stretches, stages: int) -> Array:
    """By stage, start and length: the squared distance of the stage's end from where an even split has it.

    The least sum spreads the larger stages apart. Side by side, they stall each other through the transfers between.
    """
    load_s = stretches.load_s
    before_s = np.cumsum(load_s[:, 1]) - load_s[:, 1]
    even_ends_s = np.arange(1, stages + 1) * load_s[:, 1].sum() / stages
    distances_s: Array = before_s[:, None] + load_s - even_ends_s[:, None, None]
    return distances_s**2


def _traced_back(steps: list[tuple[Indices, Indices]]) -> Indices:
    route = np.arange(len(steps[-1][0]))
    lengths = np.empty((len(route), len(steps)), dtype=np.intp)
    for stage, (parent, length) in reversed(list(enumerate(steps))):
        lengths[:, stage] = length[route]
        route = parent[route]
    return lengths
