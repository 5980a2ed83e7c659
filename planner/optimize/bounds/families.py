"""Bounds the families of a dense grid, in up to three steps that each cost more and say more.

1. `dense_bound_s` counts only the work.
2. `batches` is for models with experts, whose many expert grids and dispatchers are too dear to price for each dense
   grid. It takes *ideal* work: priced once at a huge micro-batch, and scaled down. No kernel and no collective is more
   efficient on less data, so that is a lower bound. Expert grids of one size are bounded as one, by the best of each.
3. `of` has the simulator's exact costs, for one batch of expert grids.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.family_times import OptionArrays, Stacking, StateArrays, family_times
from planner.optimize.bounds.geometry import warm_up_shape
from planner.optimize.bounds.ranked import PipelineOption, RankedFamilies
from planner.optimize.bounds.work import ExpertOption, Work, WorkArrays
from planner.optimize.tables import Tables
from searchspaces.knobs import Choices, host_room_bytes
from searchspaces.layout import Sharding
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.cost.overlap import exposed_share
from simulator.cost.sharding import State
from simulator.schedules import SCHEDULES, Shape
from simulator.spec import GIB
from simulator.step.headroom import headroom
from simulator.step.in_flight import first_backward

MAIN_KIND_TOLERANCE = 0.2  # a main kind's parameters are within this of the kind that holds most of the model's
BATCH_SPREAD = 1.04  # groups of expert grids whose bounds are this close are priced together
Mask = NDArray[np.bool_]


class Group(NamedTuple):
    """Expert grids that shard the experts alike. Those with expert TP are seldom good, so they stand apart."""

    ranks: int
    has_etp: bool

    @classmethod
    def of(cls, grid: ExpertGrid) -> "Group":
        return cls(grid.ranks, grid.etp > 1)


Batch = frozenset[Group] | None  # None: all


class Families:
    def __init__(
        self, tables: Tables, common: Choices, variants: list[Choices], ungraphed: "Families | None" = None
    ) -> None:
        """For variants of the job that differ only in their routed experts.

        `ungraphed` has the same variants without the choices that only save the host's time, such as CUDA graphs. The
        first two steps leave out the host, so its results for them serve here too.
        """
        self._layouts = tables.layouts
        self._passes = tables.passes(common)
        self._scenario = self._passes.scenario
        self._arrays = WorkArrays(tables, common, variants)
        self._experts = self._arrays.experts
        self._may_offload = any(len(self._layouts.ladders[choices]) > 1 for choices in variants)
        self._stacking = self._new_stacking(tables.kind_counts, variants)

        self._group_of = [Group.of(option.grid) for option in self._experts]
        self._groups = sorted(set(self._group_of))
        by_group = sorted(range(len(self._experts)), key=self._group_of.__getitem__)
        self._by_group = np.array(by_group, dtype=np.intp)
        self._group_starts = [[self._group_of[index] for index in by_group].index(group) for group in self._groups]
        self._uses_ideal_work = len(self._groups) > 1 and self._arrays.has_ideal_work

        self._ungraphed = ungraphed if ungraphed and ungraphed._covers(self._experts) else None

        self.dense_bound_s = cache(self._dense_bound_s)
        self.batches = cache(self._batches)
        self.of = cache(self._of)
        self._options = cache(self._list_options)
        self._group_states = cache(self._new_group_states)
        self._limit_bytes = cache(self._new_limit_bytes)

    def _new_stacking(self, kind_counts: list[int], variants: list[Choices]) -> Stacking:
        sizes = np.array([sum(self._arrays.parameters(kind)) for kind in self._passes.stack.kinds])
        usual_size = sizes[np.argmax(sizes * kind_counts)]
        layouts = self._layouts
        ways = [layouts.recompute_ways(choices) for first in variants for choices in layouts.ladders[first]]
        module_sets = sorted({modules for way in ways for modules in way.module_sets})
        in_set = np.array([[name in modules for name in self._arrays.modules] for modules in module_sets], dtype=float)
        return Stacking(
            in_set=in_set.reshape(len(module_sets), len(self._arrays.modules)),
            whole_layers=any(way.whole_layers for way in ways),
            all_or_none=layouts.rules.finest_recompute == "all",
            mixes=layouts.rules.mixes_recompute,
            counts=np.array([*kind_counts, 1, 1], dtype=float),
            main_kinds=np.flatnonzero(np.isclose(sizes, usual_size, rtol=MAIN_KIND_TOLERANCE)),
            slowdown=self._passes.slowdown,
            offloads_activations=self._scenario.job.activation_offload,
            framework=self._scenario.framework,
        )

    def _covers(self, options: list[ExpertOption]) -> bool:
        """Whether it has all of these, but for their choices that save the host's time."""
        without = self._layouts.variants.without
        return set(self._experts) >= {ExpertOption(grid, without(own, "launches")) for grid, own in options}

    def _dense_bound_s(self, dense: DenseGrid) -> float:
        """The least work, spread over all GPUs. It is infinite if one layer's activations alone fill a device."""
        if self._ungraphed:
            return self._ungraphed.dense_bound_s(dense)
        if self._layouts.is_stand_in(dense):  # it lacks only TP overlap, which never costs anything
            return self.dense_bound_s(dense._replace(overlap_tp=True))
        layer_s, saved_bytes = self._arrays.least_device_work(dense, ideal=self._uses_ideal_work)
        if saved_bytes * self._scenario.constants.memory_scale > GIB * self._scenario.device.memory_gib:
            return math.inf
        micro_batches = self._scenario.job.global_batch / dense.micro_batch
        at_once = self._scenario.cluster.gpus / (dense.tp * dense.cp)
        return self._passes.slowdown * float(layer_s @ self._stacking.counts) * micro_batches / at_once

    def _batches(self, dense: DenseGrid) -> list[tuple[float, Batch]]:
        """The groups of expert grids that may fit, in batches, each under a bound."""
        if self._ungraphed:
            return self._ungraphed.batches(dense)
        if not self._uses_ideal_work:
            return [(0, None)]
        listed, options = self._options(dense)
        if not listed:
            return []
        work = self._arrays.ideal_work(dense)
        # Less time and memory lower the bound, and so does more that recompute spares or that is put off.
        best = Work._make(self._by_groups(each, np.minimum) for each in work)._replace(
            weight_s=self._by_groups(work.weight_s, np.maximum),
            module_spared_bytes=self._by_groups(work.module_spared_bytes, np.maximum),
        )
        states = _state_arrays(np.array([self._group_states(dense.tp, option.sharding) for option in listed]))
        options = self._with_ep_limits(
            dense, options, [group.ranks > 1 and not group.has_etp for group in self._groups]
        )
        times = family_times(self._stacking, options, best, states, self._arrays.logit_bytes(dense, ideal=True))
        divides = self._layouts.gpus // options.pp % np.array([group.ranks for group in self._groups]) == 0
        bounds_s = np.where(divides, times.bound_s, np.inf).min(axis=0).tolist()

        batches: list[tuple[float, set[Group]]] = []
        for bound_s, group in sorted(zip(bounds_s, self._groups, strict=True)):
            if batches and bound_s <= BATCH_SPREAD * batches[-1][0]:
                batches[-1][1].add(group)
            elif bound_s < math.inf:
                batches.append((bound_s, {group}))
        return [(bound_s, frozenset(groups)) for bound_s, groups in batches]

    def _by_groups(self, by_expert_grid: Array, best: np.ufunc) -> Array:
        by_group: Array = best.reduceat(by_expert_grid[self._by_group], self._group_starts)
        return by_group

    def _new_group_states(self, tp: int, sharding: Sharding) -> Array:
        return self._by_groups(self._arrays.state_rows(tp, sharding), np.minimum)

    def _of(self, dense: DenseGrid, batch: Batch) -> RankedFamilies | None:
        """The families that may fit in memory."""
        listed, options = self._options(dense)
        places = [index for index, group in enumerate(self._group_of) if batch is None or group in batch]
        if not listed or not places:
            return None
        work = self._arrays.work(dense, places)
        experts = [self._experts[index] for index in places]
        rows = np.array([self._arrays.state_rows(dense.tp, option.sharding)[places] for option in listed])
        options = self._with_ep_limits(dense, options, [option.grid.ep > 1 for option in experts])
        times = family_times(self._stacking, options, work, _state_arrays(rows), self._arrays.logit_bytes(dense))

        divides = self._layouts.gpus // options.pp % np.array([option.grid.ranks for option in experts]) == 0
        possible = np.isfinite(times.bound_s) & divides & self._suits(dense, listed, experts)
        positions = np.flatnonzero(possible)
        positions = positions[np.argsort(times.bound_s.take(positions), kind="stable")]
        return RankedFamilies(dense, listed, experts, positions, np.array(times).reshape(len(times), -1).T[positions])

    def _suits(self, dense: DenseGrid, listed: list[PipelineOption], experts: list[ExpertOption]) -> Mask:
        """`Layouts.overlap_suits`, by option and expert grid."""
        suits = self._layouts.overlap_suits
        by_overlap = [[suits(dense, option.sharding.zero, overlap_ep=on) for on in (False, True)] for option in listed]
        return np.array(by_overlap)[:, [int(option.grid.overlap_ep) for option in experts]]

    def _list_options(self, dense: DenseGrid) -> tuple[list[PipelineOption], OptionArrays]:
        overlaps = {grid.overlap_ep for grid in self._layouts.expert_grids}
        listed = []
        for sharding in self._layouts.shardings(Grid(dense)):
            if any(self._layouts.overlap_suits(dense, sharding.zero, overlap_ep=on) for on in overlaps):
                # The pairs rise in vpp, so in reverse each schedule is left with its smallest.
                fewest_chunks = dict(reversed(self._layouts.schedules(dense, sharding.pp)))
                listed += [PipelineOption(sharding, schedule, chunks) for schedule, chunks in fewest_chunks.items()]
        rows = [self._option_row(dense, option) for option in listed]
        columns = np.array([[row[name] for row in rows] for name in OptionArrays._fields], dtype=float)
        return listed, OptionArrays._make(columns[..., None])

    def _option_row(self, dense: DenseGrid, option: PipelineOption) -> dict[str, float]:
        constants = self._scenario.constants
        pp = option.sharding.pp
        schedule = SCHEDULES[option.schedule]
        micro_batches = self._layouts.micro_batches(dense, pp)
        shape = warm_up_shape(Shape(option.schedule, pp, option.fewest_chunks, micro_batches))
        last_early_rank = (pp - 1) // 2
        in_flight = min(*first_backward(shape, 0).held, *first_backward(shape, last_early_rank).held)
        return {
            "pp": pp,
            "micro_batches": micro_batches,
            "in_flight": max(1, in_flight),
            "spill_bytes": host_room_bytes(self._scenario) if self._may_offload and pp == 1 else 0,
            "limit_bytes": self._limit_bytes(dense, pp, ExpertGrid()),
            "fsdp_share": exposed_share(constants.fsdp_exposed, overlapped=option.sharding.overlap_dp),
            "sync_share": exposed_share(constants.dp_exposed, overlapped=option.sharding.overlap_dp),
            "has_chunks": schedule.chunks != 1,
            "splits_backward": schedule.splits_backward,
            "has_1f1b_order": option.schedule in ("1f1b", "zb-h1") and pp > 1,
        }

    def _with_ep_limits(self, dense: DenseGrid, options: OptionArrays, has_ep: list[bool]) -> OptionArrays:
        """Expert parallelism has communicators and a margin of its own. They are least at ep 2."""
        if not any(has_ep):
            return options
        with_ep = [[self._limit_bytes(dense, int(pp), ExpertGrid(ep=2))] for pp in options.pp.flat]
        return options._replace(limit_bytes=np.where(has_ep, with_ep, options.limit_bytes))

    def _new_limit_bytes(self, dense: DenseGrid, pp: int, experts: ExpertGrid) -> float:
        room = headroom(self._scenario, Grid(dense, experts), pp)
        return room.safe_limit_bytes(has_head=pp == 1) / self._scenario.constants.memory_scale


def _state_arrays(rows: Array) -> StateArrays:
    """`rows` has the fields of `State` on its last axis."""
    state = State._make(rows.transpose(-1, 0, 1, 2))
    return StateArrays._make(getattr(state, name) for name in StateArrays._fields)
