"""`loops.py` for a 1F1B pipeline in which each stage has its own count of recomputed layers.

A count then touches only its own stage, so each stretch takes the fastest count that fits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.listing import MOST_LAYERS, has_two_options, within_reach
from planner.optimize.balance.loops import least_with_loops
from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretch_bounds import stretch_bounds_s, way_there_s
from planner.optimize.balance.stretches import lengths_of, stretches_of
from simulator.cost.table import Split, Table

FEWEST_STAGES = 12  # with fewer, CP-SAT is quick


class Route(NamedTuple):
    bound_s: float
    split: Split | None
    cells_tried: int


def has_free_stages(table: Table, rules: SplitRules) -> bool:
    is_deep = table.shape.schedule == "1f1b" and table.shape.pp >= FEWEST_STAGES and rules.sizes is None
    is_free = not rules.ranks_recompute_alike and rules.recompute_counts is None
    return is_deep and is_free and has_two_options(table) and len(table.layers) <= MOST_LAYERS


def best_route(table: Table, limits_bytes: Sequence[float], rules: SplitRules, ceiling_s: float) -> Route:
    sizes = within_reach(table, limits_bytes, rules, ceiling_s)
    if any(size.least > size.most for size in sizes):
        return Route(ceiling_s, None, 0)
    longest = max(length.most for length in lengths_of(sizes))

    # By stage, start and length. Each least figure may come from another count, which only lowers the bound.
    shape = (table.shape.pp, len(table.layers) + 2, longest + 1)
    own_s = np.full(shape, math.inf)
    load_s = np.full(shape, math.inf)
    counts = np.zeros(shape, dtype=np.intp)
    for count in range(longest + 1):
        stretches = stretches_of(table, count, longest)
        bounds_s = stretch_bounds_s(table, stretches, limits_bytes, sizes, recomputes=True)
        is_faster = (bounds_s < ceiling_s) & (stretches.load_s < load_s)
        own_s = np.minimum(own_s, bounds_s)
        load_s = np.where(is_faster, stretches.load_s, load_s)
        counts[is_faster] = count

    floor_s = own_s.min(axis=(1, 2)).max()
    loops = least_with_loops(table, own_s, load_s, way_there_s(table, recomputes=True), floor_s, ceiling_s)
    cells_tried = (longest + 1 + loops.passes) * own_s.size
    if loops.lengths is None:
        return Route(loops.bound_s, None, cells_tried)
    starts = np.cumsum(loops.lengths) - loops.lengths
    layers = loops.lengths.copy()
    layers[[0, -1]] -= 1  # the embedding and the head
    recomputed = np.minimum(counts[np.arange(len(layers)), starts, loops.lengths], layers)
    return Route(
        loops.bound_s, tuple(zip(recomputed.tolist(), (layers - recomputed).tolist(), strict=True)), cells_tried
    )
