"""A lower bound on the step time of every split of one layout, for each of its recompute choices.

The solver takes milliseconds to seconds for a layout. This takes a fraction of a millisecond, and rules out most of
them. It is the largest of several bounds, each true by itself:

- `ranks.py`: a rank must do its own work, layers are whole, and a rank holds only as many as fit;
- `whole.py`: all ranks together must hold and work through the whole model, and the pipeline has a bubble.

Without a pipeline, `single.py` takes their place.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.choices import RecomputeChoices, choices_of
from planner.optimize.bounds.geometry import Geometry, geometry, opening_layers, usual_width, warm_up_shape
from planner.optimize.bounds.ranks import RankTimes, least_maximum, rank_times
from planner.optimize.bounds.single import single_stage_bounds_s
from planner.optimize.bounds.whole import largest_stage_bound_s, mean_rank_bound_s, one_f_one_b_bound_s
from simulator.cost.table import Table


class _Problem(NamedTuple):
    table: Table
    module_costs: Array
    full_layers: Sequence[Sequence[int]]  # by set of modules: the counts of layers that are recomputed whole, rising
    limits_bytes: Array
    rules: SplitRules

    @property
    def set_starts(self) -> list[int]:
        """The index of each module set's first choice."""
        return list(accumulate((len(own) for own in self.full_layers[:-1]), initial=0))


class _RankBound(NamedTuple):
    step_s: Array  # by choice
    busiest_s: Array  # by choice: the least that the busiest rank takes for a micro-batch; only for 1F1B
    choices: RecomputeChoices
    counts: Geometry


def layout_bounds(
    table: Table,
    module_costs: Array,
    counts: Sequence[Sequence[int]],
    limits_bytes: Array,
    rules: SplitRules,
    time_factor: float = 1,
) -> list[list[float]]:
    """For each set of modules, a bound for each of its `counts` of recomputed layers; infinite where nothing fits.

    `module_costs` has `pass_columns` by set of modules and by kind, with the head last. `table` gives all the rest.
    """
    problem = _Problem(table, module_costs, counts, limits_bytes, rules)
    if not rules.allows_a_split(table.shape, len(table.layers)):
        return [[np.inf] * len(own) for own in counts]
    if table.shape.stages == 1:
        bounds_s = single_stage_bounds_s(table, module_costs, counts, limits_bytes[0])
    else:
        bounds_s = _pipeline_bounds_s(problem)
    flat = (time_factor * bounds_s).tolist()
    return [flat[start : start + len(own)] for start, own in zip(problem.set_starts, counts, strict=True)]


def _pipeline_bounds_s(problem: _Problem) -> Array:
    table = problem.table
    shape = table.shape
    limits_bytes = problem.limits_bytes
    # Each of several ranks might count on holding the few light layers that open a model, so also try without them.
    opening = opening_layers(table.layers) if shape.pp > 1 else 0
    by_rank = _rank_bound(problem, skipped=opening)
    if opening and by_rank.step_s.min() < np.inf:
        of_all = _rank_bound(problem, skipped=0)
        by_rank = of_all._replace(
            step_s=np.maximum(by_rank.step_s, of_all.step_s), busiest_s=np.maximum(by_rank.busiest_s, of_all.busiest_s)
        )

    bounds_s = by_rank.step_s
    if shape.pp > 1 and bounds_s.min() < np.inf:
        choices = by_rank.choices
        alike = problem.rules.ranks_recompute_alike
        if not alike:  # some rank may recompute nothing
            choices = choices._replace(rerun_s=np.zeros_like(choices.rerun_s))
        if len(table.rows) > 1 or shape.has_pairs:
            bounds_s = np.maximum(
                bounds_s, mean_rank_bound_s(table, choices, limits_bytes, by_rank.counts, alike=alike)
            )
        bounds_s = np.maximum(bounds_s, largest_stage_bound_s(table, by_rank.counts))
        if shape.schedule == "1f1b":
            bounds_s = np.maximum(bounds_s, one_f_one_b_bound_s(table, choices, by_rank.counts, by_rank.busiest_s))
    return bounds_s


def _rank_bound(problem: _Problem, skipped: int) -> _RankBound:
    """The bound of `ranks.py`, with the model's first `skipped` layers taken to be free."""
    table = problem.table
    shape = table.shape
    layers = len(table.layers) - skipped
    kinds = sorted(set(table.layers[skipped:]))
    counted = table._replace(rows=tuple(table.rows[kind] for kind in kinds))
    module_costs = problem.module_costs[:, [*kinds, -1]]
    choices = choices_of(counted, module_costs, problem.full_layers)
    short = warm_up_shape(shape)
    size_rules = problem.rules._replace(recompute_counts=None)  # so that more layouts share one geometry
    for width in (usual_width(layers, shape.pp), layers):
        counts = geometry(short, table.layers, size_rules, width, skipped)
        fewer, places = _with_counts_up_to(problem, width)
        distinct = choices if fewer is problem else choices_of(counted, module_costs, fewer.full_layers)
        times = rank_times(counted, distinct, problem.limits_bytes, problem.rules, counts)
        times = _ready_to_share_out(times, fewer, several_kinds=len(kinds) > 1)
        step = least_maximum(times.step_s, counts, layers)
        if not step.too_narrow:
            break
    busiest_s = np.zeros(1)
    if shape.schedule == "1f1b":
        busiest_s = least_maximum(times.load_s, counts, layers).bound[places]
    return _RankBound(step.bound[places], busiest_s, choices, counts)


def _with_counts_up_to(problem: _Problem, width: int) -> tuple[_Problem, list[int] | slice]:
    """On ranks of up to `width` layers, all counts from there on recompute the same. So the first stands for the rest.

    Also returns each choice's place among those that are left.
    """
    if all(own[-1] <= width for own in problem.full_layers):
        return problem, slice(None)
    fewer = problem._replace(full_layers=[own[: bisect_left(own, width) + 1] for own in problem.full_layers])
    places = []
    for start, own, left in zip(fewer.set_starts, problem.full_layers, fewer.full_layers, strict=True):
        places += [start + min(index, len(left) - 1) for index in range(len(own))]
    return fewer, places


def _ready_to_share_out(times: RankTimes, problem: _Problem, *, several_kinds: bool) -> RankTimes:
    """Lowers entries to what `least_maximum` needs. Lowering never makes a bound untrue."""
    if not several_kinds and problem.rules.ranks_recompute_alike:
        return times
    both = np.array(times)
    if several_kinds:  # times must never fall as a rank's layers grow: each becomes the least of it and all after it
        both = np.minimum.accumulate(both[..., ::-1], axis=-1)[..., ::-1]
    if not problem.rules.ranks_recompute_alike:  # each rank takes the count that suits it, among its modules' counts
        best_by_set = np.minimum.reduceat(both, problem.set_starts, axis=1)
        both = np.repeat(best_by_set, [len(own) for own in problem.full_layers], axis=1)
    return RankTimes(*both)
