"""A dense grid's pipeline options, each a sharding with a schedule, and what the bounds of families need of them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.geometry import warm_up_shape
from planner.optimize.bounds.work import ExpertOption
from planner.optimize.objective import Objective
from searchspaces.knobs import Choices, host_room_bytes
from searchspaces.layout import Layout, Sharding
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.cost.overlap import exposed_share
from simulator.schedules import SCHEDULES, Shape
from simulator.step.headroom import headroom
from simulator.step.in_flight import after_warm_up

Mask = NDArray[np.bool_]


class PipelineOption(NamedTuple):
    sharding: Sharding
    schedule: str
    vpps: tuple[int, ...]  # rising
    offloads: bool  # it stands for the variants that offload more activations than the first of their ladder


class OptionArrays(NamedTuple):
    """Each array has one row for each option, and one column."""

    limit_bytes: Array  # of allocated memory; it may have a column for each expert grid
    pp: Array
    micro_batches: Array
    in_flight: Array  # passes of each layer that every early rank holds, at least
    least_chunk: Array  # the fewest layers of an inner stage
    echoes: Array  # layers that the whole pipeline recomputes at least, for each that one rank does
    head_rank: Array
    spill_bytes: Array  # of activations that may wait on the host
    handicap: Array  # a factor on the step's time
    fsdp_share: Array  # of that traffic, which is exposed however much compute there is
    sync_share: Array
    has_chunks: Array  # these three are 1 or 0
    splits_backward: Array
    has_1f1b_order: Array


class PipelineOptions:
    def __init__(self, objective: Objective, common: Choices, variants: Sequence[Choices]) -> None:
        self._objective = objective
        self._layouts = objective.layouts
        self._scenario = self._layouts.variants.scenario_of(common)
        self._ladder = max((self._layouts.ladders[choices] for choices in variants), key=len)
        self._overlaps = {grid.overlap_ep for grid in self._layouts.expert_grids}
        self.of = cache(self._of)
        self._row = cache(self._new_row)
        self._limit_bytes = cache(self._new_limit_bytes)
        self._common = common
        self._without = cache(self._layouts.variants.without)

    def _of(self, dense: DenseGrid) -> tuple[list[PipelineOption], OptionArrays]:
        layouts = self._layouts
        listed = []
        for sharding in layouts.shardings(Grid(dense)):
            if not any(layouts.overlap_suits(dense, sharding.zero, overlap_ep=on) for on in self._overlaps):
                continue
            for schedule, vpps in layouts.vpps_by_schedule(dense, sharding.pp).items():
                listed.append(PipelineOption(sharding, schedule, vpps, offloads=False))
                if len(layouts.ladder(self._ladder, sharding.pp)) > 1:
                    listed.append(PipelineOption(sharding, schedule, vpps, offloads=True))

        rows = np.empty((len(listed), len(OptionArrays._fields)))
        for index, option in enumerate(listed):
            rows[index] = self._row(option, layouts.micro_batches(dense, option.sharding.pp))
        limits_bytes = [self._limit_bytes(dense, pp, 1, self._common) for pp in self._like_depths(dense, listed)]
        arrays = OptionArrays._make(rows.T[..., None])
        return listed, arrays._replace(limit_bytes=np.array(limits_bytes)[:, None])

    def _new_row(self, option: PipelineOption, micro_batches: int) -> Array:
        """All but the limit, which depends on more of the dense grid."""
        constants = self._scenario.constants
        sharding = option.sharding
        pp = sharding.pp
        schedule = SCHEDULES[option.schedule]
        shape = warm_up_shape(Shape(option.schedule, pp, option.vpps[0], micro_batches))
        last_early_rank = (pp - 1) // 2
        in_flight = min(*after_warm_up(shape, 0).held, *after_warm_up(shape, last_early_rank).held)
        plainest = Layout(Grid(), sharding, choices=self._ladder[1] if option.offloads else ())
        row = {
            "limit_bytes": 0,
            "pp": pp,
            "micro_batches": micro_batches,
            "in_flight": max(1, in_flight),
            "least_chunk": min(self._objective.least_chunk(pp, vpp) for vpp in option.vpps),
            "echoes": self._objective.recompute_echoes(shape),
            "head_rank": 0 if schedule.folded else pp - 1,
            "spill_bytes": host_room_bytes(self._scenario) if option.offloads else 0,
            "handicap": self._objective.caution.factor(plainest),
            "fsdp_share": exposed_share(constants.fsdp_exposed, overlapped=sharding.overlap_dp),
            "sync_share": exposed_share(constants.dp_exposed, overlapped=sharding.overlap_dp),
            "has_chunks": schedule.chunks != 1,
            "splits_backward": schedule.splits_backward,
            "has_1f1b_order": option.schedule in ("1f1b", "zb-h1") and pp > 1,
        }
        return np.array([row[name] for name in OptionArrays._fields], dtype=float)

    def with_ep_limits(self, dense: DenseGrid, has_ep: Mask) -> OptionArrays:
        """Expert parallelism has communicators and a margin of its own. They are least at ep 2."""
        listed, arrays = self.of(dense)
        if not has_ep.any():
            return arrays
        with_ep = [[self._limit_bytes(dense, pp, 2, self._common)] for pp in self._like_depths(dense, listed)]
        return arrays._replace(limit_bytes=np.where(has_ep, with_ep, arrays.limit_bytes))

    def with_own_limits(self, dense: DenseGrid, experts: Sequence[ExpertOption]) -> OptionArrays:
        """With each expert grid's own communicators, and its dispatcher's buffers."""
        listed, arrays = self.of(dense)
        depths = self._like_depths(dense, listed)
        columns = [(option.grid.ep, self._without(option.choices, "launches")) for option in experts]
        by_depth = {pp: [self._limit_bytes(dense, pp, *column) for column in columns] for pp in set(depths)}
        return arrays._replace(limit_bytes=np.array([by_depth[pp] for pp in depths]))

    def _like_depths(self, dense: DenseGrid, listed: list[PipelineOption]) -> list[int]:
        """For each option, a pp with the same limit. All pipelines that leave replicas have the same communicators."""
        without_replicas = self._layouts.gpus // dense.tp
        return [pp if pp == without_replicas else min(pp, 2) for pp in (option.sharding.pp for option in listed)]

    def _new_limit_bytes(self, dense: DenseGrid, pp: int, ep: int, choices: Choices) -> float:
        room = headroom(self._layouts.variants.scenario_of(choices), Grid(dense, ExpertGrid(ep=ep)), pp)
        return room.safe_limit_bytes(has_head=pp == 1) / self._scenario.constants.memory_scale
