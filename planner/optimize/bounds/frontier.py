"""Hands out a space's layouts best bound first, without listing them all.

The space is a tree: dense grids, batches of expert grids, families, layouts, and layouts with their recompute modules,
which are the *leaves*. A heap holds nodes of every level, each under a lower bound for all that lies below it. Only the
first node is ever expanded into its children, so a node whose bound is above the best plan's time stays closed.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from planner.optimize.bounds.all_memory import least_recompute_s
from planner.optimize.bounds.families import Batch, Families
from planner.optimize.bounds.likeness import Likenesses
from planner.optimize.bounds.ranked import Family, Restriction
from planner.optimize.objective import Objective
from searchspaces.knobs import Choices
from searchspaces.layout import Layout
from simulator.cost.grid import DenseGrid
from simulator.schedules import SCHEDULES, Shape

WORK_S_PER_ARRAY_PASS = 1.2e-3
Lines = dict[DenseGrid, list[DenseGrid]]  # grids that differ only in their micro-batch, under the one with 1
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
        self._likenesses: Likenesses = whole._likenesses if whole else Likenesses(objective)
        self._recomputes_s: dict[Layout, float] = whole._recomputes_s if whole else {}
        self._kinds = np.array(objective.tables.passes(()).stack.layers)
        self.expanded = 0
        if not objective.state_overfills_host():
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
        lines: Lines = {}
        for dense in filter(restriction.allows_values, self._layouts.dense_grids):
            lines.setdefault(dense._replace(micro_batch=1), []).append(dense)
        following = {_with_twice_the_cp(line) for line in lines}
        for common, families in self._families.items():
            if restriction.allows_choices(common):
                for line in lines:
                    if line not in following:
                        self._push_line(families, lines, line)

    def _push_line(self, families: Families, lines: Lines, line: DenseGrid) -> None:
        """A line's grids, and the next line. Most of a large cluster's lines have far too much CP to be priced."""
        for dense in lines[line]:
            bound_s = families.dense_bound_s(dense)
            if bound_s == math.inf:
                break  # a larger micro-batch does not fit either
            self._push(self._time_factor * bound_s, expand=partial(self._push_batches, families, dense))
        if (following := _with_twice_the_cp(line)) in lines:
            bound_s = families.more_cp_bound_s(lines[line][0])
            self._push(self._time_factor * bound_s, expand=partial(self._push_line, families, lines, following))

    def _push_batches(self, families: Families, dense: DenseGrid) -> None:
        allows_libraries = self._restriction is None or self._restriction.libraries
        for bound_s, batch in families.batches(dense):
            if batch and not allows_libraries and all(group.needs_library for group in batch):
                continue
            self._push(self._time_factor * bound_s, expand=partial(self._push_batch, families, dense, batch))

    def _push_batch(self, families: Families, dense: DenseGrid, batch: Batch) -> None:
        bound_s = self._time_factor * families.batch_bound_s(dense, batch)
        if bound_s > self._parent_s:
            self._push(bound_s, expand=partial(self._push_families, families, dense, batch))
        else:
            self._push_families(families, dense, batch)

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
        self._push(self._family_bound_s(family), family.layout, partial(self._push_layouts, family))

    def _family_bound_s(self, family: Family) -> float:
        return self._factor(family.layout) * min(self._bounds_by_vpp_s(family, self._likenesses.pipelines_s(family)))

    def _bounds_by_vpp_s(self, family: Family, pipelines_s: Iterable[float]) -> list[float]:
        pp = family.layout.sharding.pp
        by_vpp = zip(family.option.vpps, pipelines_s, self._recompute_s(family), strict=True)
        return [
            family.bound_at_s(vpp, self._objective.least_chunk(pp, vpp), pipeline_s, recompute_s)
            for vpp, pipeline_s, recompute_s in by_vpp
        ]

    def _recompute_s(self, family: Family) -> list[float]:
        """For each vpp, the bound of `all_memory.py` on the mean rank's step. It may be 0."""
        layout = family.layout
        vpps = family.option.vpps
        if len(vpps) > 1 or family.option.offloads or family.layer_costs.stacking.offloads_activations:
            return [0] * len(vpps)  # with several, `depths.py` is the cheaper way
        if layout not in self._recomputes_s:
            pp = layout.sharding.pp
            micro_batches = self._layouts.micro_batches(layout.grid.dense, pp)
            in_flight = self._objective.passes_by_layer(Shape(layout.schedule, pp, vpps[0], micro_batches))
            whole_s = least_recompute_s(family.layer_costs.memory(*family.place, pp), self._kinds, in_flight)
            self._recomputes_s[layout] = micro_batches * whole_s / pp
        return [self._recomputes_s[layout]]

    def _push_layouts(self, family: Family) -> None:
        if (bound_s := self._family_bound_s(family)) > self._parent_s:  # a reference has been made meanwhile
            self._push(bound_s, family.layout, partial(self._push_layouts, family))
            return
        self._likenesses.note_opening(family, self._parent_s)
        common = family.layout
        vpps = family.option.vpps
        by_depth_s = self._objective.depth_bounds_s(common, vpps)
        pipelines_s = map(max, by_depth_s, self._likenesses.pipelines_s(family))
        for vpp, bound_s in zip(vpps, self._bounds_by_vpp_s(family, pipelines_s), strict=True):
            layout = common._replace(vpp=vpp)
            if family.option.offloads:
                self._push_saver(bound_s, layout, self._layouts.ladders[layout.choices][1:])
            else:
                self._push(self._factor(layout) * bound_s, layout, partial(self._push_leaves, layout))

    def _push_saver(self, bound_s: float, layout: Layout, savers: list[Choices]) -> None:
        """`savers` are the variants that save ever more activations. They can help only where memory is short."""
        if savers and not self._objective.fits_without_recompute(layout):
            leaner = layout._replace(choices=savers[0])

            def expand() -> None:
                self._push_leaves(leaner)
                self._push_saver(bound_s, leaner, savers[1:])

            self._push(self._factor(leaner) * bound_s, leaner, expand)

    def _push_leaves(self, layout: Layout) -> None:
        objective = self._objective
        splits_backward = SCHEDULES[layout.schedule].splits_backward
        if splits_backward and objective.split_rules(layout) and objective.has_few_splits(layout):
            # Then this bound, which sees the bubble, is both quicker and closer than the leaves' own.
            roomy_s = objective.roomy_bound_s(layout, self._cutoff_s)
            if roomy_s >= self._cutoff_s:
                self._push(roomy_s, layout, partial(self._push_leaves, layout))
                return
        for bound_s, leaf in self._objective.leaves(layout):
            self._push(bound_s, leaf)

    def _factor(self, layout: Layout) -> float:
        """From the simulator's time to the objective's, at least."""
        return self._time_factor * self._objective.caution.factor(layout)


def _families_of(objective: Objective) -> dict[Choices, Families]:
    """Variants that differ only in their routed experts and in the host's launches are bounded together."""
    layouts = objective.layouts
    groups = layouts.variants.grouped(list(layouts.ladders), "experts", "launches")
    return {common: Families(objective, common, members) for common, members in groups.items()}


def _with_twice_the_cp(dense: DenseGrid) -> DenseGrid:
    return dense._replace(cp=2 * dense.cp)


def _is_leaf(node: Node) -> bool:
    return node.expand is None
