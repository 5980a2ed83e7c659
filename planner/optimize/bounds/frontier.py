"""Hands out a space's layouts best bound first, without listing them all.

The space is a tree: dense grids, batches of expert grids, families, layouts, and layouts with their recompute modules,
which are the *leaves*. A heap holds nodes of every level, each under a lower bound for all that lies below it. Only the
first node is ever expanded into its children, so a node whose bound is above the best plan's time stays closed.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, groupby
from typing import NamedTuple

from planner.optimize.bounds.families import Batch, Families
from planner.optimize.bounds.ranked import Family, Restriction
from planner.optimize.objective import Objective
from searchspaces.knobs import Choices
from searchspaces.layout import Layout
from simulator.cost.grid import DenseGrid
from simulator.schedules import SCHEDULES

WORK_S_PER_ARRAY_PASS = 1.2e-3
Wanted = Callable[[Layout], bool]


class Node(NamedTuple):
    bound_s: float
    order: int  # breaks ties the same way in every run
    layout: Layout | None  # from a family down; what is still open below the node has its default, as vpp 1
    expand: Callable[[], None] | None  # pushes its children; None for a leaf


class Frontier:
    def __init__(self, objective: Objective, whole: "Frontier | None" = None) -> None:
        """`whole` is for `within`."""
        self._objective = objective
        self._layouts = objective.layouts
        self._restriction: Restriction | None = None
        self._time_factor = objective.least_time_factor()
        self._order = count()
        self._heap: list[Node] = []
        self._passed_over: list[Node] = []
        self._without_pipeline: list[Node] = []  # each dense grid's best such family, as a second heap
        self._cutoff_s = math.inf  # of the latest `peek`
        self._parent_s = 0.0  # the bound of the node that was looked at last
        self._families: dict[Choices, Families] = whole._families if whole else _families_of(objective)
        self.expanded = 0
        self._push(0, expand=self._push_dense_grids)

    def within(self, restriction: Restriction) -> "Frontier":
        """A fresh frontier over a part of the space. It shares the bounds that have been worked out."""
        part = Frontier(self._objective, whole=self)
        part._restriction = restriction
        return part

    @property
    def first_bound_s(self) -> float:
        return self._heap[0].bound_s if self._heap else math.inf

    @property
    def work_s(self) -> float:
        """As `Objective.work_s`, for the bounds of families."""
        counts = (step.cache_info().misses for some in self._families.values() for step in (some.batches, some.of))
        return WORK_S_PER_ARRAY_PASS * sum(counts)

    def peek(
        self, cutoff_s: float, deadline: float = math.inf, expansions: float = math.inf, wanted: Wanted | None = None
    ) -> Layout | None:
        """The next leaf whose bound is below the cut-off. It stays, and so counts in the bound, until `pop`.

        Nodes that are not `wanted` are passed over, and are missing until `restore`.
        """
        heap = self._heap
        self._cutoff_s = cutoff_s
        limit = self.expanded + expansions
        while heap and heap[0].bound_s < cutoff_s and self.expanded < limit and time.monotonic() < deadline:
            node = heap[0]
            self._parent_s = node.bound_s
            if wanted and node.layout and not wanted(node.layout):
                self._passed_over.append(node)
            elif node.expand:
                node.expand()  # children go in before their parent comes out, so that an interrupt never loses a bound
                self.expanded += 1
            elif node.layout and self._objective.split_rules(node.layout):
                return node.layout
            heapq.heappop(heap)
        return None

    def pop(self) -> None:
        heapq.heappop(self._heap)

    def pass_over(self) -> None:
        self._passed_over.append(self._heap[0])
        heapq.heappop(self._heap)

    def restore(self) -> None:
        self._heap += self._passed_over
        self._passed_over = []
        heapq.heapify(self._heap)

    def requeue(self, bound_s: float) -> None:
        """Gives the first leaf a higher bound."""
        self._push(bound_s, self._heap[0].layout)
        heapq.heappop(self._heap)

    def put_back(self, bound_s: float, layout: Layout) -> None:
        if bound_s < math.inf:
            heapq.heappush(self._heap, Node(bound_s, next(self._order), layout, None))

    def leaves(self) -> list[tuple[float, Layout]]:
        """Those that have been met so far, best bound first."""
        return [(node.bound_s, node.layout) for node in sorted(filter(_is_leaf, self._heap)) if node.layout]

    def simple_leaves(self, tries: int) -> list[tuple[float, Layout]]:
        """The best leaves of the next families without a pipeline. Their bounds are nearly their true times."""
        leaves: list[tuple[float, Layout]] = []
        for _ in range(min(tries, len(self._without_pipeline))):
            layout = heapq.heappop(self._without_pipeline).layout
            assert layout
            leaves += self._objective.leaves(layout)
        return sorted(leaves, key=lambda leaf: leaf[0])

    def _push(self, bound_s: float, layout: Layout | None = None, expand: Callable[[], None] | None = None) -> None:
        if bound_s < math.inf:
            heapq.heappush(self._heap, Node(max(bound_s, self._parent_s), next(self._order), layout, expand))

    def _push_dense_grids(self) -> None:
        restriction = self._restriction or Restriction()
        grids = list(filter(restriction.allows_values, self._layouts.dense_grids))
        for common, families in self._families.items():
            if not restriction.allows_choices(common):
                continue
            for _, by_micro_batch in groupby(grids, key=lambda grid: grid._replace(micro_batch=1)):
                for dense in by_micro_batch:
                    bound_s = families.dense_bound_s(dense)
                    if bound_s == math.inf:
                        break  # a larger micro-batch does not fit either
                    self._push(self._time_factor * bound_s, expand=partial(self._push_batches, families, dense))

    def _push_batches(self, families: Families, dense: DenseGrid) -> None:
        for bound_s, batch in families.batches(dense):
            self._push(self._time_factor * bound_s, expand=partial(self._push_families, families, dense, batch))

    def _push_families(self, families: Families, dense: DenseGrid, batch: Batch) -> None:
        ranked = families.of(dense, batch)
        if ranked is None:
            return
        if self._restriction:
            ranked = ranked.within(self._restriction)
        if simple := ranked.first_without_pipeline():
            heapq.heappush(self._without_pipeline, Node(simple.bound_s, next(self._order), simple.layout, None))
        self._push_next_family(iter(ranked))

    def _push_next_family(self, families: Iterator[Family]) -> None:
        """A dense grid's families come in the order of their bounds, so only the first needs a place in the heap."""
        if family := next(families, None):
            self._push(self._time_factor * family.bound_s, expand=partial(self._push_family, family, families))

    def _push_family(self, family: Family, later: Iterator[Family]) -> None:
        self._push_next_family(later)
        layout = family.layout
        pp = layout.sharding.pp
        vpps = [vpp for name, vpp in self._layouts.schedules(layout.grid.dense, pp) if name == layout.schedule]
        least_s = min(family.bound_at_s(vpp, self._objective.least_chunk(pp, vpp)) for vpp in vpps)
        self._push(self._factor(layout) * least_s, layout, partial(self._push_layouts, family, vpps))

    def _push_layouts(self, family: Family, vpps: list[int]) -> None:
        common = family.layout
        pp = common.sharding.pp
        ladder = self._layouts.ladder(self._layouts.ladders[common.choices], pp)
        for vpp, pipeline_s in zip(vpps, self._objective.depth_bounds_s(common, vpps), strict=True):
            layout = common._replace(vpp=vpp)
            bound_s = self._factor(layout) * family.bound_at_s(vpp, self._objective.least_chunk(pp, vpp), pipeline_s)
            self._push(bound_s, layout, partial(self._push_leaves, layout, ladder[1:]))

    def _push_leaves(self, layout: Layout, savers: list[Choices]) -> None:
        """`savers` are the variants that save more activations. They can help only where memory is short."""
        if SCHEDULES[layout.schedule].splits_backward and self._objective.split_rules(layout):
            # With few micro-batches these schedules have a bubble that only a replay shows.
            roomy_s = self._objective.roomy_bound_s(layout, self._cutoff_s)
            if roomy_s >= self._cutoff_s:
                self._push(roomy_s, layout, partial(self._push_leaves, layout, savers))
                return
        for bound_s, leaf in self._objective.leaves(layout):
            self._push(bound_s, leaf)
        if savers and not self._objective.fits_without_recompute(layout):
            leaner = layout._replace(choices=savers[0])
            bound_s = self._parent_s * self._factor(leaner) / self._factor(layout)
            self._push(bound_s, leaner, partial(self._push_leaves, leaner, savers[1:]))

    def _factor(self, layout: Layout) -> float:
        """From the simulator's time to the objective's, at least."""
        return self._time_factor * self._objective.caution.factor(layout)


def _families_of(objective: Objective) -> dict[Choices, Families]:
    """Variants that differ only in their routed experts are bounded together."""
    layouts = objective.layouts
    variants = layouts.variants
    by_variant: dict[Choices, Families] = {}
    for common, members in variants.grouped(list(layouts.ladders), "experts").items():
        ungraphed = by_variant.get(variants.without(common, "launches"))
        by_variant[common] = Families(objective.tables, common, members, ungraphed)
    return by_variant


def _is_leaf(node: Node) -> bool:
    return node.expand is None
