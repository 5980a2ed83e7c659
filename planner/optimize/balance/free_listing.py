"""A listing for deep interleaved pipelines in which each stage has its own count of recomputed layers.

The rules leave such a pipeline few ways to size its chunks, but each has countless ways to recompute, and CP-SAT's
relaxation of the two together is weak. So only the sizes are listed. Each starts from recomputing everything, and each
rank then spends its spare memory on *plain* layers, which are not recomputed.

For a bound, a rank has as many plain layers as its cheapest chunks allow, and each saves a path as much as it could in
any chunk of the rank. For a split to replay, the plain layers are placed for real. A path visits the chunks of a rank
about equally often, so the two come close. CP-SAT closes what is left, for one choice of sizes at a time.
"""

import math
from collections.abc import Sequence

import numpy as np

from planner.optimize.balance.even_chunks import consecutive_chunks
from planner.optimize.balance.known_paths import Visits
from planner.optimize.balance.listing import MOST_LAYERS, has_two_options, moments_of, owners_of
from planner.optimize.balance.splits import SplitRules, larger_chunks_are_consecutive
from planner.optimize.balance.stretches import FULL, PLAIN, Array, cells_of, lengths_of, stretches_of
from simulator.cost.table import Split, Table, slot_times
from simulator.step.pipeline import Path

LEAST_BYTES = 1e-9  # stands in for none, below a fraction bar


def can_be_listed_freely(table: Table, rules: SplitRules) -> bool:
    if not (rules.recomputes_freely and has_two_options(table) and len(table.layers) <= MOST_LAYERS):
        return False
    trades_time_for_memory = _gains_s(table).min() >= 0 and _costs_bytes(table).min() >= 0
    return trades_time_for_memory and larger_chunks_are_consecutive(table.layers, table.shape, rules)


class FreeListing:
    def __init__(self, table: Table, limits_bytes: Sequence[float], rules: SplitRules, paths: Visits) -> None:
        self._table = table
        self._moments = moments_of(table.shape)
        self._stages = np.array(table.stages_by_rank)  # by rank and chunk
        owners = owners_of(table.shape)

        # From here on the first axis is the candidate.
        ranges = rules.size_ranges(table.shape, len(table.layers))
        lengths = consecutive_chunks(tuple(ranges), len(table.layers))
        self._sizes = lengths.copy()
        self._sizes[:, [0, -1]] -= 1  # the embedding and the head
        longest = max(length.most for length in lengths_of(ranges))
        cells = cells_of(lengths, longest + 1)
        full = stretches_of(table, len(table.layers), longest)
        plain = stretches_of(table, 0, longest)
        self._full_s, self._plain_s = (
            np.hstack([own.forward_s.take(cells), own.backward_s.take(cells), own.weight_s.take(cells)])
            for own in (full, plain)
        )
        self._after_pipeline_s = (full.tail_s.take(cells) @ owners).max(1) + table.step_s

        # By candidate and moment, with everything recomputed.
        room_bytes = np.array(limits_bytes) - table.buffer_bytes - full.static_bytes.take(cells) @ owners
        free_bytes = room_bytes[:, self._moments.rank] - full.saved_bytes.take(cells) @ self._moments.in_flight
        either_bytes = np.maximum(full.workspace_bytes, plain.workspace_bytes)
        self._sure_bytes = free_bytes - either_bytes.take(cells) @ self._moments.starts_backward
        least_bytes = min(cost.workspace_bytes for row in table.rows for cost in row.options if cost)
        workspace_bytes = np.where(self._sizes > 0, least_bytes, 0)
        workspace_bytes[:, -1] = table.last.under(PLAIN).workspace_bytes
        spare_bytes = free_bytes - workspace_bytes @ self._moments.starts_backward

        self._most_plain = self._most_plain_layers(spare_bytes)
        may_fit = (spare_bytes >= 0).all(1) & (full.update_bytes.take(cells) @ owners <= room_bytes).all(1)
        self._bounds_s = np.where(may_fit, self._longest_s(paths), np.inf)
        self._is_tried = np.zeros(len(lengths), dtype=bool)
        self.cells_listed = spare_bytes.size * table.shape.vpp

    @property
    def bound_s(self) -> float:
        return float(self._bounds_s.min(initial=math.inf))

    def add_path(self, path: Path) -> None:
        self._bounds_s = np.maximum(self._bounds_s, self._longest_s(Visits.of([path])))

    def lowest(self) -> tuple[int, tuple[int, ...]]:
        """The candidate with the lowest bound, and its sizes."""
        candidate = int(self._bounds_s.argmin())
        return candidate, tuple(self._sizes[candidate].tolist())

    def raise_bound(self, candidate: int, bound_s: float) -> None:
        self._bounds_s[candidate] = max(self._bounds_s[candidate], bound_s)

    def take_best(self, ceiling_s: float) -> Split | None:
        """A split with the untried sizes that have the lowest bound, if that is below the ceiling."""
        bounds_s = np.where(self._is_tried, np.inf, self._bounds_s)
        if bounds_s.min(initial=math.inf) >= ceiling_s:
            return None
        best = int(bounds_s.argmin())
        self._is_tried[best] = True

        sizes = self._sizes[best].tolist()
        plain = [0] * len(sizes)
        spare_bytes = self._sure_bytes[best].copy()
        costs_bytes = self._moments.in_flight * _costs_bytes(self._table).max()  # by stage and moment
        for stage in np.argsort(costs_bytes.max(1), kind="stable").tolist():
            is_held = costs_bytes[stage] > 0
            affordable = (spare_bytes[is_held] // costs_bytes[stage, is_held]).min(initial=sizes[stage])
            plain[stage] = max(0, int(affordable))
            spare_bytes -= plain[stage] * costs_bytes[stage]
        return tuple((size - own, own) for size, own in zip(sizes, plain, strict=True))

    def _most_plain_layers(self, spare_bytes: Array) -> Array:
        """By candidate and rank. At each moment, the chunks with the least in flight are filled first."""
        moments = self._moments
        stages = self._stages[moments.rank]  # by moment and chunk
        held = np.take_along_axis(moments.in_flight.T, stages, axis=1)
        order = np.argsort(held, axis=1, kind="stable")
        costs_bytes = np.take_along_axis(held, order, axis=1) * _costs_bytes(self._table).min() + LEAST_BYTES
        plain = np.zeros_like(spare_bytes)
        for stage, cost_bytes in zip(np.take_along_axis(stages, order, axis=1).T, costs_bytes.T, strict=True):
            affordable = np.floor(spare_bytes / cost_bytes).clip(0, self._sizes[:, stage])
            plain += affordable
            spare_bytes = spare_bytes - affordable * cost_bytes
        first_moments = np.searchsorted(moments.rank, np.arange(self._table.shape.pp))
        return np.minimum.reduceat(plain, first_moments, axis=1)

    def _longest_s(self, paths: Visits) -> Array:
        """By candidate: the least that the step takes, if the longest of these paths were critical."""
        visits = paths.slots
        hops_s = paths.links @ np.array(self._table.hops_s)
        by_direction = visits.reshape(len(visits), -1, self._table.shape.stages)
        gains_s = (_gains_s(self._table).max(0) @ by_direction)[:, self._stages].max(-1)  # by path and rank
        relieved_s = visits @ self._full_s.T - gains_s @ self._most_plain.T
        pipeline_s = np.maximum(relieved_s, visits @ self._plain_s.T) + hops_s[:, None]
        longest_s: Array = pipeline_s.max(0) + self._after_pipeline_s
        return longest_s


def _gains_s(table: Table) -> Array:
    """By kind and direction: how much faster a plain layer is."""
    full_s, plain_s = ([slot_times(row.under(option), table.shape) for row in table.rows] for option in (FULL, PLAIN))
    return np.subtract(full_s, plain_s)


def _costs_bytes(table: Table) -> Array:
    """By kind: how much more a plain layer saves."""
    return np.array([row.under(PLAIN).saved_bytes - row.under(FULL).saved_bytes for row in table.rows])
