"""Prices the layouts of one space: cheaply from below, or exactly through the balancer."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.balancer import Balancer, Budget
from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.tidy import with_split, without_idle_recompute
from planner.optimize.bounds.choices import pass_columns
from planner.optimize.bounds.geometry import Array
from planner.optimize.bounds.layouts import layout_bounds
from searchspaces.layouts import Layout, Layouts, Sharding
from searchspaces.rules.rules import Granularity
from simulator.cost.costing import Costing
from simulator.cost.grid import Grid
from simulator.cost.passes import Passes
from simulator.cost.sharding import Replicas
from simulator.cost.table import Split, Table, shape_of, split_of, stage_runs
from simulator.errors import InputError
from simulator.schedules import Shape, stages_by_rank
from simulator.spec import GIB, Strategy
from simulator.spec.record import MAX_LAYERS
from simulator.step.headroom import headroom
from simulator.step.memory import peaks

BOUND_EFFORT = 6e-4


class Solved(NamedTuple):
    layout: Layout
    bound_s: float  # no split of the layout is faster; infinite if none fits
    step_s: float = math.inf
    strategy: Strategy | None = None  # None if nothing was found below the cut-off


class Objective:
    def __init__(self, layouts: Layouts, granularity: Granularity) -> None:
        self.layouts, self.scenario, self.granularity = layouts, layouts.scenario, granularity
        self.passes = Passes(self.scenario)
        self.kind_counts = [self.passes.stack.layers.count(kind) for kind in range(len(self.passes.stack.kinds))]
        self._balancer = Balancer()
        self._with_room: dict[Layout, float] = {}
        self.costing = lru_cache(maxsize=4096)(self._costing)
        self._choice_rows = lru_cache(maxsize=4096)(self._choices)
        self.bounds = lru_cache(maxsize=4096)(self._bounds)
        pinned = layouts.space.values
        counts = [MAX_LAYERS if count == "all" else count for count in pinned.get("recompute_layers", ())]
        if granularity == "all" and any(0 < count < layouts.layers for count in counts):
            raise InputError(f"{self.scenario.framework.name} recomputes all layers or none; give 0 or all")
        sizes = pinned.get("layers_per_stage", [None])[0]
        if sizes and self.scenario.model.encoders:
            others = pinned.get("encoder_layers_per_stage", [(self.scenario.model.encoder_layers,)])[0]
            sizes = tuple(size + other for size, other in zip(sizes, (*others, *[0] * len(sizes)), strict=False))
        allowed = tuple(sorted(counts)) or ((0, MAX_LAYERS) if granularity == "all" else None)
        self.least_chunk = cache(self._least_chunk)
        self._freedom = SplitRules(granularity, allowed, layouts.rules.empty_ends, sizes)

    def _costing(self, grid: Grid, sharding: Sharding, schedule: str) -> Costing:
        replicas = Replicas(grid.dense.tp, grid.experts.ranks, sharding.pp, sharding.zero, sharding.zero_group)
        return Costing(self.passes, grid, replicas, overlap_dp=sharding.overlap_dp, schedule=schedule)

    def _costing_of(self, layout: Layout) -> Costing:
        return self.costing(*layout[:3])

    def _least_chunk(self, pp: int, vpp: int) -> int:
        """The fewest layers of any inner stage."""
        ranges = self._freedom.size_ranges(Shape("", pp, vpp, 1), self.layouts.layers)
        return min((least for least, _ in ranges[1:-1]), default=0)

    @property
    def work_s(self) -> float:
        """Roughly the CPU seconds spent so far, but the same in every run."""
        return self._balancer.work_s + BOUND_EFFORT * self.bounds.cache_info().misses

    def shape(self, layout: Layout) -> Shape:
        return shape_of(layout.strategy(self.layouts.gpus), self.scenario.job.global_batch)

    def table(self, layout: Layout) -> Table:
        return self._costing_of(layout).table(self.shape(layout), layout.recompute_modules)

    def limits_bytes(self, layout: Layout) -> list[float]:
        pp = layout.sharding.pp
        room, last = headroom(self.scenario, layout.grid, pp), pp * layout.vpp - 1
        plain, with_head = room.safe_limit_bytes(has_head=False), room.safe_limit_bytes(has_head=True)
        return [with_head if last in own else plain for own in stages_by_rank(layout.schedule, pp, layout.vpp)]

    def freedom(self, layout: Layout) -> SplitRules | None:
        """None if the framework refuses the layout with any recompute that the space allows."""
        freedom, layouts = self._freedom, self.layouts
        mixing = layout.recompute_modules and not layouts.rules.mixes_recompute
        if freedom.recompute_counts != (0,) and not mixing and layouts.legal(layout, recompute_layers="all"):
            return freedom
        plain = (freedom.recompute_counts is None or 0 in freedom.recompute_counts) and layouts.legal(layout)
        return freedom._replace(recompute_counts=(0,)) if plain else None

    def _choices(self, costing: Costing) -> Array:
        """`pass_columns` by set of modules and by kind, with the head last."""
        layers = (*costing.body, costing.last)
        return np.array(
            [[pass_columns(costing.cost(layer, modules)) for layer in layers] for modules in self.layouts.module_sets]
        )

    def _bounds(self, layout: Layout) -> dict[tuple[str, ...], dict[int, float]]:
        """For a layout without modules: the bound for each set of modules and each count of recomputed layers."""
        freedom, sets = self.freedom(layout), self.layouts.module_sets
        if freedom is None:
            return {}
        table = self.table(layout)
        most = max(high for _, high in freedom.size_ranges(table.shape, len(table.layers)))
        if freedom.granularity == "stage" and freedom.recompute_counts is None:
            most = min(len(table.layers), most * layout.vpp)
        own: Sequence[int] = freedom.recompute_counts or range(most + 1)
        counts = [own if self.layouts.rules.mixes_recompute or not modules else [0] for modules in sets]
        rows, limits = self._choice_rows(self._costing_of(layout)), np.array(self.limits_bytes(layout))
        found = layout_bounds(table, rows, counts, limits, freedom)
        return {
            modules: dict(zip(some, by_count, strict=True))
            for modules, some, by_count in zip(sets, counts, found, strict=True)
        }

    def leaves(self, layout: Layout) -> Iterator[tuple[float, Layout]]:
        """The layout under each set of modules with which it may fit, and the bound."""
        for modules, by_count in self.bounds(layout).items():
            if (bound_s := min(by_count.values())) < math.inf:
                yield bound_s, layout._replace(recompute_modules=modules)

    def solve(
        self,
        layout: Layout,
        gap: float,
        cutoff_s: float = math.inf,
        budget: Budget | None = None,
        *,
        use_bounds: bool = True,
        sufficient_bound_s: float = math.inf,
    ) -> Solved:
        freedom = self.freedom(layout)
        if freedom is None:
            return Solved(layout, math.inf)
        floor_s, ceiling_s = 0.0, math.inf
        if use_bounds:
            by_count = self.bounds(layout._replace(recompute_modules=()))[layout.recompute_modules]
            floor_s = min(by_count.values())
            if (
                layout.recompute_modules
                and layout.sharding.pp > 1
                and sufficient_bound_s < math.inf
                and floor_s < cutoff_s < math.inf
            ):
                floor_s = max(floor_s, self._bound_with_room_s(layout, freedom, cutoff_s))
            if floor_s >= cutoff_s:
                return Solved(layout, floor_s)
        table, limits = self.table(layout), self.limits_bytes(layout)
        options = [(floor_s, freedom)]
        if use_bounds and (freedom.ranks_recompute_alike or table.shape.stages == 1):
            options = [(max(floor_s,b), freedom._replace(recompute_counts=(n,))) for n, b in sorted(by_count.items(), key=lambda p: p[1])]
        split, step_s, bound_s = None, math.inf, math.inf
        for b, rules in options:
            target = min(cutoff_s, step_s / (1 + gap))
            if b >= min(target, sufficient_bound_s):
                bound_s = min(bound_s, b)
                break
            found = self._balancer.balance(table, limits, rules, gap=gap, cutoff_s=target, known_bound_s=b,
                sufficient_bound_s=sufficient_bound_s, budget=budget, use_listing=use_bounds)
            bound_s = min(bound_s, found.bound_s)
            if found.step_s < step_s:
                split, step_s = found.split, found.step_s
        strategy = split and self._strategy(layout, without_idle_recompute(table, limits, freedom, split))
        return Solved(layout, min(bound_s, ceiling_s), step_s, strategy or None)

    def _bound_with_room_s(self, layout: Layout, freedom: SplitRules, cutoff_s: float) -> float:
        """Recompute only adds time, so one bound without it, and without a limit on memory, serves every module."""
        plain = layout._replace(recompute_modules=())
        if plain not in self._with_room and not self.scenario.job.activation_offload:
            table, roomy = self.table(plain), [1e6 * GIB] * layout.sharding.pp
            found = self._balancer.balance(
                table,
                roomy,
                freedom._replace(recompute_counts=(0,)),
                gap=0.005,
                cutoff_s=cutoff_s,
                budget=Budget(3, 0.1),
            )
            self._with_room[plain] = found.bound_s
        return self._with_room.get(plain, 0)

    def allocated_bytes(self, layout: Layout, strategy: Strategy) -> list[float]:
        table = self.table(layout)
        return [peak.allocated_bytes for peak in peaks(table, stage_runs(table, split_of(strategy)))]

    def needed_gib(self, layout: Layout, strategy: Strategy) -> float:
        room = headroom(self.scenario, layout.grid, layout.sharding.pp)
        return room.needed_bytes(max(self.allocated_bytes(layout, strategy))) / GIB

    def _strategy(self, layout: Layout, split: Split) -> Strategy:
        return with_split(layout.strategy(self.layouts.gpus), split, self.scenario.model)
