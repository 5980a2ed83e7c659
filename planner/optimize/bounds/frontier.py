"""Hands out layouts best bound first. A family is expanded only when its own bound comes up."""

import heapq
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from planner.optimize.bounds.families import Families, Family
from planner.optimize.objective import Objective
from searchspaces.layouts import Layout
from simulator.cost.grid import DenseGrid


class Frontier:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._layouts, self._families = objective, objective.layouts, Families(objective)
        self._order = count()  # breaks ties the same way in every run
        # Each entry is a bound, and either a layout or a function that pushes the members of a family.
        self._heap: list[tuple[float, int, Layout | Callable[[], None]]] = []
        self._floor_s = 0.0  # the bound of the family that is being expanded
        self.wanted: Callable[[Layout], bool] = lambda _: True  # may look at the grid and the sharding
        self.push(0, self._push_dense_grids)
        self.expanded = 0

    @property
    def bound_s(self) -> float:
        """No layout that is still to come is faster."""
        return self._heap[0][0] if self._heap else math.inf

    def push(self, bound_s: float, entry: Layout | Callable[[], None], *, inherit: bool = True) -> None:
        """A member is no faster than the family that was looked at last, which it comes from."""
        if bound_s < math.inf:
            heapq.heappush(self._heap, (max(bound_s, self._floor_s * inherit), next(self._order), entry))

    def peek(self, cutoff_s: float, deadline: float = math.inf, budget: float = math.inf) -> Layout | None:
        """The next layout whose bound is below the cut-off. It stays, and so counts in the bound, until `pop`."""
        heap, limit = self._heap, self.expanded + budget
        while heap and heap[0][0] < cutoff_s and self.expanded < limit and time.monotonic() < deadline:
            self._floor_s, _, entry = heap[0]
            if not isinstance(entry, Layout):
                entry()  # members go in before their family comes out, so that an interrupt never loses a bound
                self.expanded += 1
            elif self.wanted(entry) and self._objective.freedom(entry):
                return entry
            heapq.heappop(heap)
        return None

    def preview(self, budget: int) -> Iterator[tuple[float, Layout]]:
        """Uses up the frontier: in order while the budget of expansions lasts, then the layouts met on the way."""
        limit = self.expanded + budget
        while layout := self.peek(math.inf, budget=limit - self.expanded):
            yield heapq.heappop(self._heap)[0], layout
        yield from ((bound_s, entry) for bound_s, _, entry in sorted(self._heap) if isinstance(entry, Layout))

    def pop(self) -> None:
        heapq.heappop(self._heap)

    def _push_dense_grids(self) -> None:
        for grid in self._layouts.dense_grids:
            self.push(self._families.dense_bound_s(grid), partial(self._push_families, grid))

    def _push_families(self, dense: DenseGrid) -> None:
        self._push_next(self._families.of(dense))

    def _push_next(self, families: Iterator[Family]) -> None:
        if family := next(families, None):
            self.push(family.bound_s, partial(self._push_depths, family, families))

    def _push_depths(self, family: Family, rest: Iterator[Family]) -> None:
        self._push_next(rest)
        pp = family.sharding.pp
        layouts = [
            Layout(family.grid, family.sharding, *pair)
            for pair in self._layouts.schedules(pp)
            if pair[0] == family.schedule
        ]
        for layout in layouts if self.wanted(layouts[0]) else ():
            chunk = self._objective.least_chunk(pp, layout.vpp)
            self.push(family.bound_at_s(layout.vpp, chunk), partial(self._push_leaves, layout))

    def _push_leaves(self, layout: Layout) -> None:
        for bound_s, leaf in self._objective.leaves(layout) if self.wanted(layout) else ():
            self.push(bound_s, leaf)
