"""A lower bound on a family's pipeline from another of the same shape, which has been balanced.

With few micro-batches the bubble is large, and only a replay shows how large. But thousands of families may share one
schedule, depth and number of micro-batches, and differ only in what their layers cost. A pipeline's time is the longest
of some sums of those costs. So if each of a family's costs is at least a share of a *reference's*, every split of it
takes at least that share of the reference's time, and so of the least time that the reference has with any split.

The reference is one of these families, without recompute, transfers or a limit on memory. All of those only add time.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.family_times import BODY, HEAD
from planner.optimize.bounds.ranked import Family
from planner.optimize.objective import Objective
from simulator.cost.table import Pass, Row, Table
from simulator.schedules import SCHEDULES, Shape

FAMILIES_A_REFERENCE = 4  # of one shape are opened before the first is made
MOST_VPPS = 2  # a reference is balanced with each; with more, `depths.py` is the cheaper way
MOST_ROUNDS = 8  # micro-batches for each rank; with more, the bubble is small
REACH = 1.3  # a reference's time is proven up to this many times the bound that the search has reached
EMBEDDING = -2


class _Reference(NamedTuple):
    slots_s: Array
    pipelines_s: Array  # by vpp


class Likenesses:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._references: dict[tuple[Shape, ...], list[_Reference]] = {}
        self._opened = Counter[tuple[Shape, ...]]()

    def pipelines_s(self, family: Family) -> list[float]:
        """For each vpp, a bound on the pipeline's time. It may be 0."""
        bounds_s = np.zeros(len(family.option.vpps))
        if references := self._references.get(self._shapes(family)):
            slots_s = _slots_s(family)
            for reference in references:
                is_counted = reference.slots_s > 0
                share = (slots_s[is_counted] / reference.slots_s[is_counted]).min()
                bounds_s = np.maximum(bounds_s, share * reference.pipelines_s)
        by_vpp: list[float] = bounds_s.tolist()
        return by_vpp

    def note_opening(self, family: Family, reached_s: float) -> None:
        """The family may become a reference. Each further one of a shape waits twice as long."""
        shapes = self._shapes(family)
        pp = family.layout.sharding.pp
        if family.layout.schedule == "1f1b":  # `family_times.py` knows its bubble
            return
        if pp == 1 or len(shapes) > MOST_VPPS or shapes[0].micro_batches > MOST_ROUNDS * pp:
            return
        references = self._references.setdefault(shapes, [])
        self._opened[shapes] += 1
        slots_s = _slots_s(family)
        if self._opened[shapes] < FAMILIES_A_REFERENCE * 2 ** len(references) or not slots_s.any():
            return
        tables = (self._bare_table(family, shape) for shape in shapes)
        pipelines_s = [self._objective.roomy_step_s(table, REACH * reached_s) for table in tables]
        references.append(_Reference(slots_s, np.array(pipelines_s)))

    def _shapes(self, family: Family) -> tuple[Shape, ...]:
        layout = family.layout
        pp = layout.sharding.pp
        micro_batches = self._objective.layouts.micro_batches(layout.grid.dense, pp)
        return tuple(Shape(layout.schedule, pp, vpp, micro_batches) for vpp in family.option.vpps)

    def _bare_table(self, family: Family, shape: Shape) -> Table:
        def row(forward_s: float, backward_s: float, weight_s: float) -> Row:
            cost = Pass(forward_s, backward_s, saved_bytes=0, weight_s=weight_s)
            return Row("reference", options=(cost, cost), static_bytes=0)

        rows = [row(*times_s) for times_s in family.passes_s.T.tolist()]
        return Table(
            shape=shape,
            rows=tuple(rows[BODY]),
            layers=self._objective.tables.passes(()).stack.layers,
            first=row(0, 0, 0),
            last=rows[HEAD],
            hops_s=(0,) * (shape.stages - 1),
        )


def _slots_s(family: Family) -> Array:
    """`slot_times`, by direction and kind. The embedding is left out: it is small, and so would often set the share."""
    forward_s, backward_s, weight_s = np.delete(family.passes_s, EMBEDDING, axis=1)
    if SCHEDULES[family.layout.schedule].splits_backward:
        return np.array([forward_s, backward_s - weight_s, weight_s])
    return np.array([forward_s, backward_s])
