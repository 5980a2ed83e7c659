"""The program of `formulation.py`, solved by trying every split at once in arrays.

With one count of recomputed layers for all stages, few splits are worth a look: the rules keep interleaved chunks even,
and with one chunk a rank a good plan's time rules out most stage sizes. Then a list of them beats CP-SAT by far.
Each known path is one matrix product over the list, and strikes out the splits that it shows to be too slow.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.candidates import MOST_CELLS, Candidates, single_chunks
from planner.optimize.balance.even_chunks import consecutive_chunks, freely_ordered_chunks
from planner.optimize.balance.known_paths import Visits
from planner.optimize.balance.sieve import Constraints, Sieve
from planner.optimize.balance.splits import Range, SplitRules, larger_chunks_are_consecutive
from planner.optimize.balance.stretches import Array, Indices, Stretches, cells_of, lengths_of, stretches_of
from simulator.cost.table import Split, Table
from simulator.schedules import Shape, stages_by_rank
from simulator.step.in_flight import peak_moments
from simulator.step.pipeline import Path

MOST_LAYERS = 256  # the table of stretches grows with the square of this
LONG_LIST = 5000  # splits
SAMPLE_CELLS = 16_000


def has_two_options(table: Table) -> bool:
    return all(len(row.options) == 2 and None not in row.options for row in table.rows)


def can_be_listed(table: Table, rules: SplitRules) -> bool:
    shape = table.shape
    has_one_count = len(rules.recompute_counts or ()) == 1
    has_few_splits = shape.vpp == 1 or rules.sizes is not None or rules.has_even_chunks(shape)
    return has_two_options(table) and has_one_count and has_few_splits and len(table.layers) <= MOST_LAYERS


class Listing:
    """The splits that fit, and that the known `paths` allow to beat `ceiling_s`."""

    def __init__(
        self,
        table: Table,
        limits_bytes: Sequence[float],
        rules: SplitRules,
        ceiling_s: float,
        paths: Visits,
        *,
        may_sample: bool = False,
    ) -> None:
        """With `may_sample` a long list is cut short. One replay from it then lets a second list be far shorter."""
        self._may_sample = may_sample
        self.is_sample = False
        self._table = table
        assert rules.recompute_counts
        (self._full_layers,) = rules.recompute_counts
        self._owners = owners_of(table.shape)
        sizes = within_reach(table, limits_bytes, rules, ceiling_s)
        self._stretches = stretches_of(table, self._full_layers, max(length.most for length in lengths_of(sizes)))
        candidates = self._candidates(limits_bytes, rules, sizes, ceiling_s, paths)
        self._lengths = candidates.lengths
        self.unlisted_bound_s = candidates.unlisted_bound_s
        self._cells = cells_of(self._lengths, self._stretches.forward_s.shape[1])
        self.cells_listed = self._cells.size + candidates.cells_tried

        stretches = self._stretches
        slots = (stretches.forward_s, stretches.backward_s, stretches.weight_s)
        self._durations_s = np.hstack([self._by_stage(times_s) for times_s in slots])
        self._after_pipeline_s = (self._owners.T @ self._by_stage(stretches.tail_s).T).max(0) + table.step_s
        self._bounds_s = self._longest_s(paths)
        self._keep(self._bounds_s < ceiling_s)
        self._keep(self._fits(limits_bytes))

    def add_path(self, path: Path) -> None:
        self._bounds_s = np.maximum(self._bounds_s, self._longest_s(Visits.of([path])))

    def take_best(self, ceiling_s: float) -> tuple[Split | None, float]:
        """The listed split with the lowest bound, if that is below the ceiling, and the bound. It leaves the list."""
        if self._bounds_s.min(initial=math.inf) >= ceiling_s:
            return None, ceiling_s
        best = int(self._bounds_s.argmin())
        bound_s = float(self._bounds_s[best])
        sizes = self._lengths[best].tolist()
        sizes[0] -= 1
        sizes[-1] -= 1
        self._bounds_s[best] = math.inf
        self._keep(self._bounds_s < ceiling_s)
        return tuple((min(size, self._full_layers), max(0, size - self._full_layers)) for size in sizes), bound_s

    def _candidates(
        self, limits_bytes: Sequence[float], rules: SplitRules, sizes: list[Range], ceiling_s: float, paths: Visits
    ) -> Candidates:
        table = self._table
        shape = table.shape
        if any(size.least > size.most for size in sizes):
            return Candidates(np.zeros((0, shape.stages), dtype=np.intp))
        if rules.sizes or shape.stages == 1:
            return Candidates(np.array([[length.least for length in lengths_of(sizes)]]))
        if shape.vpp == 1:
            recomputes = self._full_layers > 0
            return single_chunks(
                table, self._stretches, limits_bytes, sizes, recomputes=recomputes, ceiling_s=ceiling_s
            )

        if larger_chunks_are_consecutive(table.layers, shape, rules):
            return self._consecutive_candidates(tuple(sizes), ceiling_s)
        return self._freely_ordered_candidates(
            tuple(sizes), self._constraints(limits_bytes, ceiling_s, paths), ceiling_s
        )

    def _consecutive_candidates(self, sizes: tuple[Range, ...], ceiling_s: float) -> Candidates:
        layers = len(self._table.layers)
        load_s = self._stretches.load_s
        busiest_s = (self._owners.T @ load_s.take(_consecutive_cells(sizes, layers, load_s.shape[1]))).max(0)
        listed, unlisted_bound_s = self._least_busy(busiest_s, ceiling_s, MOST_CELLS)
        return Candidates(consecutive_chunks(sizes, layers)[listed], unlisted_bound_s)

    def _freely_ordered_candidates(
        self, sizes: tuple[Range, ...], constraints: Constraints, ceiling_s: float
    ) -> Candidates:
        sieve = Sieve(freely_ordered_chunks(sizes, len(self._table.layers)), self._stretches)
        sieve.apply(constraints)
        busiest_s = sieve.busiest_s(self._stretches.load_s, self._owners)
        listed, unlisted_bound_s = self._least_busy(busiest_s, ceiling_s, MOST_CELLS)
        if self._may_sample and len(listed) > LONG_LIST:
            self.is_sample = True
            listed, unlisted_bound_s = self._least_busy(busiest_s, ceiling_s, SAMPLE_CELLS)
        return Candidates(sieve.splits.only(listed).joined(), unlisted_bound_s, sieve.cells_tried)

    def _least_busy(self, busiest_s: Array, ceiling_s: float, most_cells: int) -> tuple[Indices, float]:
        """The splits whose busiest rank's own work is below the ceiling, and a bound on those that find no room."""
        shape = self._table.shape
        bounds_s = shape.micro_batches * busiest_s + self._table.step_s
        kept = np.flatnonzero(bounds_s < ceiling_s)
        most = most_cells // shape.stages
        if len(kept) <= most:
            return kept, math.inf
        order = np.argpartition(bounds_s, most)
        return order[:most], float(bounds_s[order[most]])

    def _constraints(self, limits_bytes: Sequence[float], ceiling_s: float, paths: Visits) -> Constraints:
        """Those of `_longest_s`, with the mean rank's tail in place of the longest, and those of `_fits`."""
        table = self._table
        stages = table.shape.stages
        on_paths = Stretches(*np.zeros((len(Stretches._fields), len(paths.slots), stages)))
        by_direction = paths.slots.reshape(len(paths.slots), -1, stages).swapaxes(0, 1)
        on_paths.forward_s[...], on_paths.backward_s[...], on_paths.weight_s[...] = by_direction
        on_paths.tail_s[...] = 1 / table.shape.pp
        limits_s = ceiling_s - table.step_s - paths.links @ np.array(table.hops_s)

        moments = moments_of(table.shape)
        at_moments = Stretches(*np.zeros((len(Stretches._fields), len(moments.rank), stages)))
        at_moments.static_bytes[...] = self._owners.T[moments.rank]
        at_moments.saved_bytes[...] = moments.in_flight.T
        at_moments.workspace_bytes[...] = moments.starts_backward.T
        room_bytes = np.array(limits_bytes)[moments.rank] - table.buffer_bytes
        weights = np.vstack([np.stack(on_paths, axis=1), np.stack(at_moments, axis=1)])
        return Constraints(weights, np.concatenate([limits_s, room_bytes]))

    def _by_stage(self, costs: Array) -> Array:
        return costs.take(self._cells)

    def _longest_s(self, paths: Visits) -> Array:
        """By split: the step, if the longest of these paths were critical."""
        hops_s = paths.links @ np.array(self._table.hops_s)
        longest_s: Array = (paths.slots @ self._durations_s.T + hops_s[:, None]).max(0) + self._after_pipeline_s
        return longest_s

    def _fits(self, limits_bytes: Sequence[float]) -> Indices:
        """The splits that fit, as `simulator.step.memory.peaks` counts memory."""
        if not len(self._cells):
            return np.zeros(0, dtype=np.intp)
        stretches = self._stretches
        moments = moments_of(self._table.shape)
        static_bytes = self._by_stage(stretches.static_bytes) @ self._owners + self._table.buffer_bytes
        room_bytes = np.array(limits_bytes) - static_bytes
        in_update_bytes = self._by_stage(stretches.update_bytes) @ self._owners
        at_moments_bytes = self._by_stage(stretches.saved_bytes) @ moments.in_flight
        at_moments_bytes += self._by_stage(stretches.workspace_bytes) @ moments.starts_backward
        fits = (in_update_bytes <= room_bytes).all(1) & (at_moments_bytes <= room_bytes[:, moments.rank]).all(1)
        return np.flatnonzero(fits)

    def _keep(self, splits: Indices | NDArray[np.bool_]) -> None:
        self._lengths = self._lengths[splits]
        self._cells = self._cells[splits]
        self._durations_s = self._durations_s[splits]
        self._after_pipeline_s = self._after_pipeline_s[splits]
        self._bounds_s = self._bounds_s[splits]


@lru_cache(maxsize=16)
def _consecutive_cells(sizes: tuple[Range, ...], layers: int, width: int) -> Indices:
    """Those of `consecutive_chunks`, by stage and split."""
    return np.ascontiguousarray(cells_of(consecutive_chunks(sizes, layers), width).T)


def within_reach(table: Table, limits_bytes: Sequence[float], rules: SplitRules, ceiling_s: float) -> list[Range]:
    """With one chunk a rank, the stages' sizes are cut to what the cheapest layers allow. That keeps arrays small."""
    sizes = rules.size_ranges(table.shape, len(table.layers))
    if table.shape.vpp > 1:
        return sizes
    most = longest_stage(table, limits_bytes, ceiling_s)
    return [Range(size.least, min(size.most, most)) for size in sizes]


def longest_stage(table: Table, limits_bytes: Sequence[float], ceiling_s: float) -> int:
    """No split that fits and is below the ceiling has more layers in a stage."""
    layer_s = min(cost.forward_s + cost.backward_s for row in table.rows for cost in row.options if cost)
    layer_bytes = min(row.static_bytes for row in table.rows)
    most = float(len(table.layers))
    if layer_s:
        most = min(most, ceiling_s / (table.shape.micro_batches * layer_s))
    if layer_bytes:
        most = min(most, max(limits_bytes) / layer_bytes)
    return max(0, int(most))


@lru_cache(maxsize=256)
def owners_of(shape: Shape) -> Array:
    """By stage and rank: 1 if the rank holds the stage."""
    owners = np.zeros((shape.stages, shape.pp))
    for rank, stages in enumerate(stages_by_rank(shape.schedule, shape.pp, shape.vpp)):
        owners[stages, rank] = 1
    return owners


class Moments(NamedTuple):
    """Those at which some rank's memory may peak."""

    rank: Indices  # by moment
    in_flight: Array  # by stage and moment
    starts_backward: Array


@lru_cache(maxsize=64)
def moments_of(shape: Shape) -> Moments:
    owned = stages_by_rank(shape.schedule, shape.pp, shape.vpp)
    moments = [(rank, moment) for rank, own in enumerate(peak_moments(shape)) for moment in own]
    ranks = np.array([rank for rank, _ in moments])
    in_flight = np.zeros((shape.stages, len(moments)))
    in_flight[np.array(owned)[ranks], np.arange(len(moments))[:, None]] = [moment.held for _, moment in moments]
    starts_backward = np.zeros_like(in_flight)
    for index, (rank, moment) in enumerate(moments):
        if moment.chunk is not None:
            starts_backward[owned[rank][moment.chunk], index] = 1
    return Moments(ranks, in_flight, starts_backward)
