"""Families of layouts, as the frontier takes them.

A family is the layouts that share a grid, a sharding, a schedule and a variant of the job. They differ only in their
chunks a rank and in their recompute.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array, Indices
from planner.optimize.bounds.family_times import LayerCosts
from planner.optimize.bounds.options import PipelineOption
from planner.optimize.bounds.work import ExpertOption
from searchspaces.knobs import Choices
from searchspaces.layout import Layout, Sharding
from simulator.cost.grid import DenseGrid, Grid
from simulator.cost.overlap import interleaved_wait_s


class Family(NamedTuple):
    layout: Layout  # with one chunk a rank, and no modules
    option: PipelineOption
    layer_costs: LayerCosts
    place: tuple[int, int]  # in those: its option and its expert grid
    bound_s: float
    pipeline_s: float  # a bound without the tail, which is the gradient sync and the optimizer step
    busy_s: float  # the same from one rank's layers and waits alone
    work_s: float  # the mean rank's layers, without any bubble
    starts_s: float  # what a rank adds to those two for each of its chunks, to start the passes
    layer_s: float  # the least by which a layer on an earlier rank delays a later one
    tail_s: float  # with one micro-batch to hide traffic behind
    deep_tail_s: float  # with pp of them, as all chunks but one have

    @property
    def passes_s(self) -> Array:
        return self.layer_costs.passes_s(*self.place)

    def bound_at_s(self, vpp: int, least_chunk: int, known_pipeline_s: float, recompute_s: float) -> float:
        """A tighter bound for the members with `vpp` chunks a rank, each of at least `least_chunk` layers.

        `recompute_s` is what recompute adds to the mean rank's step.
        """
        pp = self.layout.sharding.pp
        # Rank r starts after r chunks, of which the first may be empty. This is the mean of r - 1 over the ranks.
        chunks_ahead = (pp - 1) * (pp - 2) / (2 * pp)
        lead_s = chunks_ahead * least_chunk * self.layer_s
        rank_s = max(self.busy_s, self.work_s + recompute_s + lead_s) + vpp * self.starts_s
        pipeline_s = max(self.pipeline_s, rank_s, known_pipeline_s)
        return pipeline_s + interleaved_wait_s(self.tail_s, self.deep_tail_s, vpp)


class Restriction(NamedTuple):
    """A part of the space."""

    pins: Mapping[str, int] = {}  # keys of the dense grid or the sharding
    libraries: bool = True  # variants that need a further library are in it

    def allows_values(self, record: DenseGrid | Sharding) -> bool:
        return all(getattr(record, name, value) == value for name, value in self.pins.items())

    def allows_choices(self, choices: Choices) -> bool:
        return self.libraries or not any(choice.library for choice in choices)

    def allows(self, layout: Layout) -> bool:
        has_pins = self.allows_values(layout.grid.dense) and self.allows_values(layout.sharding)
        return has_pins and self.allows_choices(layout.choices)


@dataclass(frozen=True)
class RankedFamilies:
    """Those of one dense grid, best bound first. Few of them are ever looked at, so they stay in arrays until then."""

    dense: DenseGrid
    options: list[PipelineOption]
    experts: list[ExpertOption]
    positions: Indices  # of each family, among all pairs of an option and an expert grid
    figures: Array  # by family: the fields of `FamilyTimes`
    layer_costs: LayerCosts

    def __iter__(self) -> Iterator[Family]:
        return map(self._family, range(len(self.positions)))

    def within(self, restriction: Restriction) -> "RankedFamilies":
        options = np.array([restriction.allows_values(option.sharding) for option in self.options], dtype=bool)
        experts = np.array([restriction.allows_choices(option.choices) for option in self.experts], dtype=bool)
        allowed = np.outer(options, experts).take(self.positions)
        return replace(self, positions=self.positions[allowed], figures=self.figures[allowed])

    def first_without_pipeline(self) -> Family | None:
        has_pipeline = np.array([option.sharding.pp > 1 or option.offloads for option in self.options], dtype=bool)
        ranks = np.flatnonzero(~has_pipeline[self.positions // len(self.experts)])
        return self._family(int(ranks[0])) if len(ranks) else None

    def _family(self, rank: int) -> Family:
        option_index, experts_index = divmod(int(self.positions[rank]), len(self.experts))
        option = self.options[option_index]
        experts = self.experts[experts_index]
        layout = Layout(Grid(self.dense, experts.grid), option.sharding, option.schedule, choices=experts.choices)
        return Family(layout, option, self.layer_costs, (option_index, experts_index), *self.figures[rank].tolist())
