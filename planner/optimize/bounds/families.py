"""Bounds the families of a dense grid, in up to four steps that each cost more and say more.

1. `dense_bound_s` counts only the work.
2. `batches` spares pricing every micro-batch, expert grid and dispatcher. It takes *ideal* work, as the first step
   does: priced once at a huge micro-batch, and scaled down. No kernel and no collective is more efficient on less
   data, so that is a lower bound. Expert grids of one size are bounded as one, by the best of each.
3. `batch_bound_s` counts only the work again, but at its exact cost, for one batch of expert grids.
4. `of` has all the simulator's exact costs for that batch.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.busiest import Ways
from planner.optimize.bounds.family_times import Stacking, StateArrays, family_times
from planner.optimize.bounds.options import Mask, PipelineOption, PipelineOptions
from planner.optimize.bounds.ranked import RankedFamilies
from planner.optimize.bounds.work import ExpertOption, Work, WorkArrays
from planner.optimize.objective import Objective
from searchspaces.knobs import Choices
from searchspaces.layout import Sharding
from searchspaces.recompute import Modules
from simulator.cost.grid import DenseGrid
from simulator.cost.sharding import State
from simulator.cost.waits import step_overhead_s
from simulator.schedules import SCHEDULES
from simulator.spec import GIB

MAIN_KIND_TOLERANCE = 0.2  # a main kind's parameters are within this of the kind that holds most of the model's
KEPT_STATES = 64
BATCH_SPREAD = 1.15  # groups of expert grids whose bounds are this close are priced together


class Group(NamedTuple):
    """Expert grids that shard the experts alike.

    Those with expert TP are seldom good, so they stand apart. So do those that need a library: they are often much
    faster than the rest, and one search leaves them out.
    """

    ranks: int
    has_etp: bool
    needs_library: bool

    @classmethod
    def of(cls, option: ExpertOption) -> "Group":
        return cls(option.grid.ranks, option.grid.etp > 1, any(choice.library for choice in option.choices))


Batch = frozenset[Group] | None  # None: all


class Families:
    def __init__(self, objective: Objective, common: Choices, variants: list[Choices]) -> None:
        """For variants of the job that differ only in their routed experts, and in the host's launches."""
        tables = objective.tables
        self._layouts = tables.layouts
        self._passes = tables.passes(common)
        self._scenario = self._passes.scenario
        self._arrays = WorkArrays(tables, common, variants)
        self._options = PipelineOptions(objective, common, variants)
        module_sets = sorted(self._layouts.module_sets)
        self._stacking = self._new_stacking(tables.kind_counts, module_sets, variants)

        schedules = self._layouts.space.values.get("schedule", self._layouts.rules.schedules)
        self._may_split_backward = any(SCHEDULES[name].splits_backward for name in schedules if name in SCHEDULES)

        # By expert grid.
        self._experts = self._arrays.experts
        self._places = _places_by_group(self._experts)
        self._ways = self._new_ways(module_sets)
        self._ranks = np.array([option.grid.ranks for option in self._experts])
        self._overlaps_ep = np.array([option.grid.overlap_ep for option in self._experts])
        place_of = {grid: place for place, grid in enumerate(self._layouts.expert_grids)}
        self._grid_places = np.array([place_of[option.grid] for option in self._experts], dtype=np.intp)

        # The eager expert grids, in the order of their groups.
        eager = self._arrays.eager_experts
        self._groups = sorted({Group.of(option) for option in eager})
        self._group_ranks = np.array([group.ranks for group in self._groups])
        self._group_has_ep = np.array([group.ranks > 1 and not group.has_etp for group in self._groups])
        self._eager_places = _places_by_group(eager)
        self._by_group = np.array(
            [place for group in self._groups for place in self._eager_places[group]], dtype=np.intp
        )
        self._group_starts = np.cumsum([0, *(len(self._eager_places[group]) for group in self._groups)])[:-1]
        self._eager_grid_places = [place_of[option.grid] for option in eager]
        self._any_way = Ways._make(accepted.any(axis=-1, keepdims=True) for accepted in self._ways)

        self.dense_bound_s = cache(self._dense_bound_s)
        self.batches = cache(self._batches)
        self.batch_bound_s = cache(self._batch_bound_s)
        self.of = cache(self._of)
        self._group_states = cache(self._new_group_states)
        self._states = lru_cache(KEPT_STATES)(self._new_states)
        self._group_work_of_one = cache(self._new_group_work_of_one)
        self._accepted = cache(self._new_accepted)

    def _new_stacking(self, kind_counts: list[int], module_sets: list[Modules], variants: list[Choices]) -> Stacking:
        sizes = np.array([sum(self._arrays.parameters(kind)) for kind in self._passes.stack.kinds])
        usual_size = sizes[np.argmax(sizes * kind_counts)]
        rules = self._layouts.rules
        in_set = np.array([[name in modules for name in self._arrays.modules] for modules in module_sets], dtype=float)
        return Stacking(
            in_set=in_set.reshape(len(module_sets), len(self._arrays.modules)),
            all_or_none=rules.finest_recompute == "all",
            mixes=rules.mixes_recompute,
            counts=np.array([*kind_counts, 1, 1], dtype=float),
            main_kinds=np.flatnonzero(np.isclose(sizes, usual_size, rtol=MAIN_KIND_TOLERANCE)),
            slowdown=self._passes.slowdown,
            pass_s=self._scenario.constants.pass_s,
            step_s=min(step_overhead_s(self._layouts.variants.scenario_of(choices)) for choices in variants),
            offloads_activations=self._scenario.job.activation_offload,
            framework=self._scenario.framework,
        )

    def _new_ways(self, module_sets: list[Modules]) -> Ways:
        layouts = self._layouts
        ways = Ways(
            np.zeros((len(module_sets), len(self._experts)), dtype=bool), np.zeros(len(self._experts), dtype=bool)
        )
        for first, ladder in layouts.ladders.items():
            is_own = np.array([option.choices == first for option in self._experts], dtype=bool)
            if not is_own.any():
                continue
            for way in map(layouts.recompute_ways, ladder):
                ways.module_sets[np.outer([modules in way.module_sets for modules in module_sets], is_own)] = True
                if way.whole_layers:
                    ways.whole_layers[is_own] = True
        return ways

    def _dense_bound_s(self, dense: DenseGrid) -> float:
        """The least work spread over all GPUs, or one micro-batch's round trip, which no pipeline shortens.

        It is infinite if one layer's activations alone fill a device.
        """
        if not self._experts:
            return math.inf
        if self._layouts.is_stand_in(dense):  # it lacks only TP overlap, which never costs anything
            return self.dense_bound_s(dense._replace(overlap_tp=True))
        least = self._arrays.least_device_work(dense)
        if least.held_bytes * self._scenario.constants.memory_scale > GIB * self._scenario.device.memory_gib:
            return math.inf
        counts = self._stacking.counts
        round_trip_s = float((least.passing_s if self._may_split_backward else least.layer_s) @ counts)
        return max(self._spread_s(dense, float(least.layer_s @ counts)), self._passes.slowdown * round_trip_s)

    def more_cp_bound_s(self, dense: DenseGrid) -> float:
        """For the grids like this one with twice its cp or more, at any micro-batch. It may be 0.

        If keys and values travel, every token's share of that traffic doubles with cp, and its work stays the same.
        That decides only among groups of several whole fabrics: a smaller group may gain links by growing.
        """
        fabrics, rest = divmod(dense.tp * dense.cp, self._scenario.cluster.nvlink_domain)
        if fabrics < 2 or rest or dense.cp == 1 or dense.cp_mode == "a2a":
            return 0
        if not self._experts or not self._arrays.has_ideal_work:
            return 0
        if self._layouts.is_stand_in(dense):
            dense = dense._replace(overlap_tp=True)
        layer_s = self._arrays.least_device_work(dense).layer_s
        return self._spread_s(dense, float(layer_s @ self._stacking.counts))

    def _spread_s(self, dense: DenseGrid, micro_batch_s: float) -> float:
        """The step, if no rank were ever idle."""
        micro_batches = self._scenario.job.global_batch / dense.micro_batch
        at_once = self._scenario.cluster.gpus / (dense.tp * dense.cp)
        return self._passes.slowdown * (micro_batch_s * micro_batches / at_once + self._stacking.step_s)

    def _batch_bound_s(self, dense: DenseGrid, batch: Batch) -> float:
        if batch is None:
            return 0
        places = [place for group in batch for place in self._eager_places[group]]
        return self._spread_s(dense, self._arrays.least_eager_work_s(dense, places, self._stacking.counts))

    def _batches(self, dense: DenseGrid) -> list[tuple[float, Batch]]:
        """The groups of expert grids that may fit, in batches, each under a bound."""
        if not self._arrays.has_ideal_work:
            return [(0, None)]
        listed, _ = self._options.of(dense)
        if not listed:
            return []
        best = self._ideal_group_work(dense)
        states = self._group_states(dense.tp, tuple(option.sharding for option in listed))
        options = self._options.with_ep_limits(dense, self._group_has_ep)
        logit_bytes = self._arrays.logit_bytes(dense, ideal=True)
        times, _ = family_times(self._stacking, options, best, states, self._any_way, logit_bytes)
        divides = self._layouts.gpus // options.pp % self._group_ranks == 0
        bounds_s = np.where(divides, times.bound_s, np.inf).min(axis=0).tolist()

        batches: list[tuple[float, set[Group]]] = []
        latest: dict[bool, tuple[float, set[Group]]] = {}  # with a library, and without
        for bound_s, group in sorted(zip(bounds_s, self._groups, strict=True)):
            if bound_s == math.inf:
                break
            if group.needs_library not in latest or bound_s > BATCH_SPREAD * latest[group.needs_library][0]:
                latest[group.needs_library] = (bound_s, set())
                batches.append(latest[group.needs_library])
            latest[group.needs_library][1].add(group)
        return [(bound_s, frozenset(groups)) for bound_s, groups in batches]

    def _ideal_group_work(self, dense: DenseGrid) -> Work:
        """Only the passes' times are not in proportion to the micro-batch, because of the launches."""
        of_one = self._group_work_of_one(dense._replace(micro_batch=1))
        forward_s, backward_s = (self._by_groups(own.T, np.minimum).T for own in self._arrays.ideal_passes_s(dense))
        return Work._make(dense.micro_batch * own for own in of_one)._replace(
            forward_s=forward_s, backward_s=backward_s
        )

    def _new_group_work_of_one(self, dense: DenseGrid) -> Work:
        """Less time and memory lower the bound, and so does more that recompute spares or that is put off."""
        work = self._arrays.ideal_work(dense)
        gains = ("weight_s", "skipped_s", "module_spared_bytes")
        bests = dict.fromkeys(Work._fields, np.minimum) | dict.fromkeys(gains, np.maximum)
        return Work._make(self._by_groups(getattr(work, name).T, bests[name]).T for name in Work._fields)

    def _by_groups(self, by_expert_grid: Array, best: np.ufunc) -> Array:
        """The last axis is that of the eager expert grids."""
        by_group: Array = best.reduceat(by_expert_grid.take(self._by_group, axis=-1), self._group_starts, axis=-1)
        return by_group

    def _new_states(self, tp: int, shardings: tuple[Sharding, ...]) -> Array:
        """By field of `StateArrays`, kind, sharding and expert grid of the space."""
        rows = np.array([self._arrays.state_rows(tp, sharding) for sharding in shardings])
        state = State._make(rows.transpose(3, 2, 0, 1))
        return np.array([getattr(state, name) for name in StateArrays._fields], order="C")

    def _new_group_states(self, tp: int, shardings: tuple[Sharding, ...]) -> StateArrays:
        by_group = self._by_groups(self._states(tp, shardings).take(self._eager_grid_places, axis=-1), np.minimum)
        return StateArrays._make(by_group.transpose(0, 2, 3, 1))

    def _of(self, dense: DenseGrid, batch: Batch) -> RankedFamilies | None:
        """The families that may fit in memory."""
        listed, _ = self._options.of(dense)
        places = sorted(place for group in batch or self._groups for place in self._places[group])
        if not listed or not places:
            return None
        work = self._arrays.work(dense, places)
        grid_places = self._grid_places[places]
        states = self._states(dense.tp, tuple(option.sharding for option in listed)).take(grid_places, axis=-1)
        experts = [self._experts[index] for index in places]
        options = self._options.with_own_limits(dense, experts)
        ways = Ways._make(accepted[..., places] for accepted in self._ways)
        logit_bytes = self._arrays.logit_bytes(dense)
        times, layer_costs = family_times(
            self._stacking, options, work, StateArrays._make(states.transpose(0, 2, 3, 1)), ways, logit_bytes
        )

        divides = self._layouts.gpus // options.pp % self._ranks[places] == 0
        possible = np.isfinite(times.bound_s) & divides & self._suits(dense, listed)[:, places]
        positions = np.flatnonzero(possible)
        positions = positions[np.argsort(times.bound_s.take(positions), kind="stable")]
        figures = np.array(times).reshape(len(times), -1).T[positions]
        return RankedFamilies(dense, listed, experts, positions, figures, layer_costs)

    def _suits(self, dense: DenseGrid, listed: list[PipelineOption]) -> Mask:
        """By option and expert grid: whether they go together."""
        suits = self._layouts.overlap_suits
        by_overlap = [[suits(dense, option.sharding.zero, overlap_ep=on) for on in (False, True)] for option in listed]
        accepted = np.array([self._accepted(option) for option in listed])
        both: Mask = np.array(by_overlap)[:, self._overlaps_ep.astype(int)] & accepted
        return both

    def _new_accepted(self, option: PipelineOption) -> Mask:
        """By expert grid. An option that offloads needs a variant that can, and EP overlap has rules of its own."""
        layouts = self._layouts
        sharding = option.sharding
        by_variant = {}
        for choices in {experts.choices for experts in self._experts}:
            has_variant = not option.offloads or len(layouts.ladders[choices]) > 1
            by_variant[choices, False] = has_variant
            if self._overlaps_ep.any():
                is_refused = layouts.refuses_overlap_ep(
                    choices, sharding.zero, option.schedule, has_pipeline=sharding.pp > 1
                )
                by_variant[choices, True] = has_variant and not is_refused
        return np.array([by_variant[experts.choices, experts.grid.overlap_ep] for experts in self._experts])


def _places_by_group(experts: list[ExpertOption]) -> dict[Group, list[int]]:
    places: dict[Group, list[int]] = {}
    for place, option in enumerate(experts):
        places.setdefault(Group.of(option), []).append(place)
    return places
