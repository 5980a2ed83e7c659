"""Prices the layouts of one space: cheaply from below, or exactly through the balancer."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from planner.optimize.balance.as_strategy import with_split
from planner.optimize.balance.balancer import Balanced, Balancer, Budget
from planner.optimize.balance.listing import longest_stage
from planner.optimize.balance.splits import Range, SplitRules, larger_chunks_are_consecutive
from planner.optimize.balance.stretches import Array
from planner.optimize.balance.tidy import without_idle_recompute
from planner.optimize.bounds.depths import depth_bounds_s
from planner.optimize.bounds.geometry import passes_by_layer, warm_up_shape
from planner.optimize.bounds.layouts import layout_bounds
from planner.optimize.caution import Caution
from planner.optimize.tables import Tables, split_rules_of
from planner.plan import Plan
from planner.scenarios import priced
from searchspaces.knobs import Choices, host_bytes_a_gpu, host_room_bytes, job_settings
from searchspaces.layout import Layout, Sharding
from searchspaces.layouts import Layouts
from searchspaces.recompute import Modules
from searchspaces.rules.rules import Granularity
from simulator.arithmetic import ceil_div
from simulator.cost.grid import Grid
from simulator.cost.state import offloads_shards
from simulator.cost.table import Table
from simulator.layers.hook import Hook
from simulator.schedules import SCHEDULES, Shape
from simulator.soundness import checked_strategy
from simulator.spec import GIB, Strategy
from simulator.step.estimate import predict

if TYPE_CHECKING:
    from planner.measurements import Measurements

KEPT_BOUNDS = 4096
WORK_S_PER_BOUND = 1e-3
WORK_S_PER_BOUND_CELL = 1.5e-7  # for each recompute choice, layer and kind
WORK_S_PER_REFUSAL = 2e-4
BOUNDLESS_BYTES = 1e6 * GIB
FEW_STAGES = 10
ROOMY_GAP = 0.002
ROOMY_REPLAYS = 4  # under a schedule that splits its backward, whose bubble no other bound sees


class Solved(NamedTuple):
    layout: Layout
    bound_s: float  # no split of the layout is faster; infinite if none fits
    step_s: float = math.inf
    strategy: Strategy | None = None  # None if nothing was found below the cut-off


class Objective:
    """All its times are the simulator's, corrected by any runs that the plan's calibration keeps and handicapped."""

    def __init__(
        self, plan: Plan, hook: Hook | None, layouts: Layouts, granularity: Granularity, tables: Tables | None = None
    ) -> None:
        self.plan = plan
        self.hook = hook
        self.layouts = layouts
        self.granularity = granularity
        self.tables = tables or Tables(layouts)
        self.bounds = lru_cache(KEPT_BOUNDS)(self._bounds)
        self.split_rules = lru_cache(KEPT_BOUNDS)(self._split_rules)
        self.least_chunk = cache(self._least_chunk)
        self.measurements = cache(self._measurements)
        self._rules = split_rules_of(layouts, granularity)
        self.caution = Caution(plan, layouts)
        self._balancer = Balancer()
        self._depth_bounds_s: dict[Layout, list[float]] = {}
        self._bounds_work_s = 0.0
        self._roomy_bounds_s: dict[Layout, float] = {}

    @property
    def work_s(self) -> float:
        """Roughly the CPU seconds spent so far, but the same in every run."""
        return self._balancer.work_s + self._bounds_work_s

    def job_with(self, choices: Choices) -> Plan:
        """The input, without its strategy and its record of a run, and with a variant's choices."""
        settings = job_settings(choices)
        assumed = tuple(key for key in self.plan.assumed if key.removeprefix("job.") not in settings)
        job = self.plan.job.replace(**settings)
        return self.plan.replace(job=job, assumed=assumed, strategy=None, id=None, measured=None, meta=None)

    def plan_of(self, solved: Solved) -> Plan:
        return priced(self.job_with(solved.layout.choices).replace(strategy=solved.strategy), self.hook)

    def _measurements(self, choices: Choices) -> "Measurements | None":
        if not (self.plan.calibration and self.plan.calibration.jobs):
            return None
        from planner.measurements import Measurements

        return Measurements.of(self.job_with(choices), self.hook) or None

    def least_time_factor(self) -> float:
        """No layout's correction is smaller, so it scales the bounds of whole families."""
        known = [self.measurements(choices) for choices in self.layouts.variants.all]
        return min(runs.least_time_factor if runs else 1 for runs in known)

    def _time_factor(self, layout: Layout) -> float:
        runs = self.measurements(layout.choices)
        measured = runs.time_factor(layout.strategy(self.layouts.gpus)) if runs else 1
        return measured * self.caution.factor(layout)

    def without_handicap_s(self, layout: Layout, time_s: float) -> float:
        return time_s / self.caution.factor(layout)

    def _least_chunk(self, pp: int, vpp: int) -> int:
        """The fewest layers of any inner stage."""
        ranges = self._rules.size_ranges(Shape("", pp, vpp, 1), self.layouts.layers)
        return min((size.least for size in ranges[1:-1]), default=0)

    def passes_by_layer(self, shape: Shape) -> Array:
        """For each of the model's layers, the least that it has in flight in any split."""
        return passes_by_layer(warm_up_shape(shape), self.layouts.layers, self._rules)

    def recompute_echoes(self, shape: Shape) -> float:
        """For each layer that one rank recomputes whole, the pipeline recomputes at least so many, or else all.

        With one count for all stages, a rank recomputes at most that count in each chunk. If chunks are even, every
        inner stage reaches the count, unless it covers the largest stage. More chunks only raise the ratio.
        """
        if self._rules.ranks_recompute_alike and self._rules.has_even_chunks(shape):
            return (shape.stages - 2) / shape.vpp
        return 1

    def _split_rules(self, layout: Layout) -> SplitRules | None:
        """None if the framework refuses the layout with any recompute that the space allows."""
        rules = self._rules
        counts = rules.recompute_counts
        would_mix = layout.recompute_modules and not self.layouts.rules.mixes_recompute
        if layout.recompute_modules and self._has_own_offload(layout):
            return None
        may_recompute = counts != (0,) and not would_mix and self.layouts.legal(layout, recompute_layers="all")
        may_keep_all = (counts is None or 0 in counts) and self.layouts.legal(layout)
        has_own_offload = self._has_own_offload(layout)
        input_fills_host = self._input_offloads_to_known_host(layout)
        if may_recompute and may_keep_all and not (has_own_offload or input_fills_host):
            return rules
        allowed = [0] if may_keep_all else []
        if may_recompute:
            allowed += filter(None, counts or range(self.layouts.layers + 1))
        if has_own_offload:
            room_bytes = host_room_bytes(self.layouts.scenario)
            allowed = [count for count in allowed if self.tables.host_bytes(layout, count) <= room_bytes]
        elif input_fills_host:  # if no count suits the host the layout is still legal, and `solve` turns it down
            room_bytes = host_bytes_a_gpu(self.plan.cluster)
            allowed = [count for count in allowed if self.tables.host_bytes(layout, count) <= room_bytes] or allowed
        return rules._replace(recompute_counts=tuple(allowed)) if allowed else None

    def _input_offloads_to_known_host(self, layout: Layout) -> bool:
        """Its activations, and without a pipeline. Then recomputing more layers may spare the host."""
        is_known = self.plan.cluster.host_memory_gib is not None
        return is_known and self.plan.job.activation_offload and layout.sharding.pp == 1

    def _has_own_offload(self, layout: Layout) -> bool:
        """Whether the search, and not the input, has turned on the offloading of activations."""
        offloads = self.layouts.variants.scenario_of(layout.choices).job.activation_offload
        return offloads and not self.plan.job.activation_offload

    def _bounds(self, layout: Layout) -> dict[Modules, dict[int, float]]:
        """For a layout without modules: the bound for each set of modules and each count of recomputed layers."""
        rules = self.split_rules(layout)
        module_sets = self.layouts.recompute_ways(layout.choices).module_sets
        if rules is None or not module_sets or (self._has_own_offload(layout) and () not in module_sets):
            self._bounds_work_s += WORK_S_PER_REFUSAL
            return {}
        table = self.tables.table(layout)
        module_sets, counts = self._recompute_choices(layout, rules, table)
        self._count_work(table, counts)
        limits_bytes = np.array(self.tables.limits_bytes(layout))
        factor = self._time_factor(layout)
        bounds_s = layout_bounds(
            table, self.tables.module_costs(layout, module_sets), counts, limits_bytes, rules, factor
        )
        return {
            modules: dict(zip(own_counts, own_bounds_s, strict=True))
            for modules, own_counts, own_bounds_s in zip(module_sets, counts, bounds_s, strict=True)
        }

    def _count_work(self, table: Table, counts: list[Sequence[int]]) -> None:
        cells = sum(map(len, counts)) * len(table.layers) * len(table.rows)
        self._bounds_work_s += WORK_S_PER_BOUND + WORK_S_PER_BOUND_CELL * cells

    def _recompute_choices(
        self, layout: Layout, rules: SplitRules, table: Table
    ) -> tuple[tuple[Modules, ...], list[Sequence[int]]]:
        """The sets of modules, and for each the counts of recomputed layers that go with it."""
        layers = self.layouts.layers
        largest = max(size.most for size in rules.size_ranges(table.shape, layers))
        if rules.recomputes_freely:  # then a count is a rank's total
            largest = min(layers, largest * layout.vpp)
        largest = min(largest, longest_stage(table, self.tables.limits_bytes(layout), math.inf))
        counts: Sequence[int] = rules.recompute_counts or range(largest + 1)
        module_sets = self.layouts.recompute_ways(layout.choices).module_sets
        if self._has_own_offload(layout):  # it takes the place of recomputing modules
            module_sets = ((),)
        mixes = self.layouts.rules.mixes_recompute
        return module_sets, [counts if mixes or not modules else [0] for modules in module_sets]

    def depth_bounds_s(self, family: Layout, vpps: Sequence[int]) -> list[float]:
        """For each vpp, rising: a bound on the pipeline's time, before any correction. It may be 0."""
        if family not in self._depth_bounds_s:
            layout = family._replace(vpp=vpps[0])
            rules = self.split_rules(layout) if len(vpps) > 1 and self._rules.ranks_recompute_alike else None
            if rules is None or self.plan.job.activation_offload or family.sharding.pp == 1:
                return [0] * len(vpps)
            table = self.tables.table(layout)
            module_sets, counts = self._recompute_choices(layout, rules, table)
            self._count_work(table, counts)
            if not module_sets:
                return [math.inf] * len(vpps)
            module_costs = self.tables.module_costs(layout, module_sets)
            limits_bytes = np.array(self.tables.limits_bytes(layout))
            self._depth_bounds_s[family] = depth_bounds_s(table, module_costs, counts, limits_bytes, rules, vpps)
        return self._depth_bounds_s[family]

    def leaves(self, layout: Layout) -> Iterator[tuple[float, Layout]]:
        """The layout under each set of modules with which it may fit, and the bound."""
        for modules, by_count in self.bounds(layout).items():
            bound_s = min(by_count.values())
            if bound_s < math.inf and self.useful_part(layout, modules) == modules:
                yield bound_s, layout._replace(recompute_modules=modules)

    def useful_part(self, layout: Layout, modules: Modules) -> Modules:
        """Without any module that spares nothing here, if the space has that set too."""
        costing = self.tables.costing(layout)
        layers = (*costing.body, costing.last)
        for name in modules:
            fewer = tuple(other for other in modules if other != name)
            if fewer in self.bounds(layout) and all(
                costing.cost(layer, fewer).saved_bytes <= costing.cost(layer, modules).saved_bytes for layer in layers
            ):
                return self.useful_part(layout, fewer)
        return modules

    def fits_without_recompute(self, layout: Layout) -> bool:
        """Only ever true without a pipeline, where there is one split to check."""
        if layout.sharding.pp > 1 or self.bounds(layout).get((), {}).get(0, math.inf) == math.inf:
            return False
        strategy = layout.strategy(self.layouts.gpus)
        strategy = with_split(strategy, ((0, self.layouts.layers),), self.plan.model)
        return self.tables.allocated_bytes(layout, strategy) <= self.tables.limits_bytes(layout)

    def has_few_splits(self, layout: Layout) -> bool:
        """Chunks in any order make twice as many with each further stage."""
        if layout.vpp == 1 or layout.sharding.pp * layout.vpp <= FEW_STAGES:
            return True
        return larger_chunks_are_consecutive(
            self.tables.passes(()).stack.layers, self.tables.shape(layout), self._rules
        )

    def roomy_bound_s(self, layout: Layout, cutoff_s: float) -> float:
        """Recompute only adds time. So one bound without it, and without a limit on memory, serves all its choices."""
        plain = layout.without_modules()
        offloads = self.layouts.variants.scenario_of(layout.choices).job.activation_offload
        if layout.sharding.pp == 1 or cutoff_s == math.inf or offloads:  # recompute may spare a copy to the host
            return 0
        if plain not in self._roomy_bounds_s:
            factor = self._time_factor(layout)
            bound_s = self.roomy_step_s(self.tables.table(plain), cutoff_s / factor)
            self._roomy_bounds_s[plain] = _scaled(bound_s, factor, cutoff_s)
        return self._roomy_bounds_s[plain]

    def roomy_step_s(self, table: Table, cutoff_s: float) -> float:
        """A bound on every split without recompute, whether it fits or not."""
        limits_bytes = [BOUNDLESS_BYTES] * table.shape.pp
        rules = self._rules._replace(recompute_counts=(0,))
        replays = ROOMY_REPLAYS if SCHEDULES[table.shape.schedule].splits_backward else 1
        budget = Budget(solver_s=0, replays=replays)
        found = self._balancer.balance(table, limits_bytes, rules, gap=ROOMY_GAP, cutoff_s=cutoff_s, budget=budget)
        return found.bound_s

    def solve(
        self,
        layout: Layout,
        gap: float,
        cutoff_s: float = math.inf,
        budget: Budget | None = None,
        *,
        use_bounds: bool = True,
        sufficient_bound_s: float = math.inf,
        size_limits: Range | None = None,
    ) -> Solved:
        """The layout's best split, as `Balancer.balance` finds it. Without `use_bounds`, CP-SAT does all the work.

        With `size_limits` on the stages, the bound holds only for such splits.
        """
        rules = self.split_rules(layout)
        if rules is None:
            return Solved(layout, math.inf)
        rules = rules._replace(size_limits=size_limits)
        table = self.tables.table(layout)
        limits_bytes = self.tables.limits_bytes(layout)
        factor = self._time_factor(layout)

        best = Balanced(None, math.inf, math.inf)
        bound_s = math.inf
        most_tried = -1  # of the counts of recomputed layers
        for known_bound_s, case in self._cases(layout, rules) if use_bounds else [(0, rules)]:
            target_s = min(cutoff_s, best.step_s / (1 + gap))
            if known_bound_s >= min(target_s, sufficient_bound_s):
                bound_s = min(bound_s, known_bound_s)
                break
            count = min(case.recompute_counts or [0])
            if min(count, most_tried) >= longest_stage(table, limits_bytes, target_s / factor):
                bound_s = min(bound_s, target_s)  # both counts recompute every layer of any split that matters
                continue
            most_tried = max(most_tried, count)
            found = self._balancer.balance(
                table,
                limits_bytes,
                case,
                gap=gap,
                cutoff_s=target_s / factor,
                known_bound_s=known_bound_s / factor,
                sufficient_bound_s=sufficient_bound_s / factor,
                budget=budget,
                use_listing=use_bounds,
            )
            bound_s = min(bound_s, _scaled(found.bound_s, factor, target_s))
            if factor * found.step_s < best.step_s:
                best = found._replace(step_s=factor * found.step_s)
        if best.split is None:
            return Solved(layout, bound_s)

        split = without_idle_recompute(table, limits_bytes, rules, best.split)
        strategy = with_split(layout.strategy(self.layouts.gpus), split, self.plan.model)
        runs = self.measurements(layout.choices)
        if runs and runs.ran_out(strategy):
            return Solved(layout, math.inf)
        if not self._overfills_host(layout, strategy):
            return Solved(layout, bound_s, best.step_s, strategy)
        if layout.sharding.pp == 1:
            return Solved(layout, math.inf)
        # The balancer knows nothing of the host. An even split asks less of it, but proves nothing about the others.
        even = Range(self.layouts.layers // table.shape.stages, ceil_div(self.layouts.layers, table.shape.stages))
        if size_limits == even:
            return Solved(layout, bound_s)
        return self.solve(layout, gap, cutoff_s, budget, size_limits=even)._replace(bound_s=bound_s)

    def state_overfills_host(self) -> bool:
        """Whether no layout can help: each has at least the offloaded state of plain data parallelism."""
        cluster = self.plan.cluster
        if cluster.host_memory_gib is None or not offloads_shards(self.plan.job):
            return False
        if self.layouts.scenario.framework.data_parallel == "pytorch":  # smaller groups may spare FSDP's padding
            return False
        shardings = (Sharding(pp=1, zero=zero, zero_group=None, overlap_dp=False) for zero in self.layouts.rules.zeros)
        plain = (Layout(Grid(), sharding) for sharding in shardings)
        return min(map(self.tables.host_state_bytes, plain)) > host_bytes_a_gpu(cluster)

    def _overfills_host(self, layout: Layout, strategy: Strategy) -> bool:
        scenario = self.layouts.variants.scenario_of(layout.choices)
        job = scenario.job
        offloads = offloads_shards(job) or job.activation_offload
        if scenario.cluster.host_memory_gib is None or not offloads:
            return False
        return predict(scenario, checked_strategy(scenario, strategy)).overfills_host

    def _cases(self, layout: Layout, rules: SplitRules) -> list[tuple[float, SplitRules]]:
        """Where one count of recomputed layers serves all stages, each count is a case of its own. Best bound first."""
        by_count = self.bounds(layout.without_modules()).get(layout.recompute_modules, {})
        if not by_count:
            return []
        if rules.ranks_recompute_alike or layout.sharding.pp == 1:
            ranked = sorted(by_count, key=by_count.__getitem__)
            return [(by_count[count], rules._replace(recompute_counts=(count,))) for count in ranked]
        return [(min(by_count.values()), rules)]

    def needed_gib(self, solved: Solved) -> float:
        """On the fullest rank."""
        assert solved.strategy
        allocated_bytes = max(self.tables.allocated_bytes(solved.layout, solved.strategy))
        return self.tables.headroom(solved.layout).needed_bytes(allocated_bytes) / GIB


def _scaled(bound_s: float, factor: float, cutoff_s: float) -> float:
    """A bound that had reached the cut-off still does, however the product rounds."""
    return max(factor * bound_s, cutoff_s) if bound_s >= cutoff_s / factor else factor * bound_s
