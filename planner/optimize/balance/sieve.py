"""Thins out a long list of even splits, before each is priced.

The problem. Sixteen chunks in any order make a hundred thousand splits. Nearly all are too slow on some known path,
or do not fit at some moment, but to check each against every path and moment takes as long as dozens of replays.

The method. Each of those constraints limits a sum over the stages, and so the sum of a front half's share and a back
half's. To apply one constraint to the whole list then takes two lookups a split. A sample of the list shows which few
constraints strike out the most. The sample only picks constraints, so no split is lost that meets them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.even_chunks import Halves
from planner.optimize.balance.stretches import Array, Indices, Stretches, cells_of

FEW_SPLITS = 400  # are priced as quickly as they are thinned out
SAMPLE = 100
LEAST_STRUCK_SHARE = 0.1  # of the sample, for a constraint to be worth a pass over the list
ROUNDING = 1 + 1e-9  # a sum in another order must not strike out a split that is right at a limit


class Constraints(NamedTuple):
    """Each limits a weighted sum of the stages' costs."""

    weights: Array  # by constraint, field of `Stretches` and stage
    limits: Array


class Sieve:
    def __init__(self, splits: Halves, stretches: Stretches) -> None:
        positions, width = stretches.forward_s.shape
        self.splits = splits
        self.cells_tried = 0
        self._costs = np.array(stretches).reshape(len(stretches), -1)  # by field and cell
        self._middle = splits.fronts.shape[1]
        back_starts = positions - splits.backs.sum(axis=1, keepdims=True)
        last_cell = positions * width - 1  # a half that is in no split may be longer than the model
        self._front_cells = cells_of(splits.fronts, width).clip(0, last_cell)
        self._back_cells = (back_starts * width + cells_of(splits.backs, width)).clip(0, last_cell)

    def apply(self, constraints: Constraints) -> None:
        """Leaves all the splits that meet the constraints, and some that do not."""
        limits = ROUNDING * constraints.limits
        while len(self.splits.front_of) > FEW_SPLITS:
            chosen = list(self._most_striking(constraints.weights, limits))
            if not chosen:
                return
            for index in chosen:
                self.splits = self.splits.only(np.flatnonzero(self._sums(constraints.weights[index]) <= limits[index]))

    def busiest_s(self, load_s: Array, owners: Array) -> Array:
        """By split: the most that a rank takes for one micro-batch. `owners` is by stage and rank."""
        fronts_s = (load_s.take(self._front_cells) @ owners[: self._middle]).T
        backs_s = (load_s.take(self._back_cells) @ owners[self._middle :]).T
        busiest_s = np.zeros(len(self.splits.front_of))
        for front_s, back_s in zip(fronts_s, backs_s, strict=True):
            busiest_s = np.maximum(busiest_s, self._added(front_s, back_s))
        return busiest_s

    def _most_striking(self, weights: Array, limits: Array) -> Iterator[int]:
        """Each is the constraint that strikes out the most of what the earlier ones have left of a sample."""
        splits = self.splits
        sample = splits.only(np.linspace(0, len(splits.front_of) - 1, SAMPLE).astype(np.intp))
        cells = np.hstack([self._front_cells[sample.front_of], self._back_cells[sample.back_of]])
        costs = self._costs.take(cells.T, axis=1).reshape(-1, SAMPLE)  # by field and stage, and by split
        # With more room than the list gets, so that what the sample strikes out is sure to go, and the loop ends.
        strikes = weights.reshape(len(weights), -1) @ costs > ROUNDING * limits[:, None]
        while (counts := strikes.sum(axis=1)).max() >= LEAST_STRUCK_SHARE * SAMPLE:
            best = int(counts.argmax())
            yield best
            strikes = strikes[:, ~strikes[best]]

    def _sums(self, weights: Array) -> Array:
        """By split. `weights` is by field and stage."""
        by_stage = weights.T @ self._costs  # by stage and cell
        fronts = _over_stages(by_stage[: self._middle], self._front_cells)
        backs = _over_stages(by_stage[self._middle :], self._back_cells)
        return self._added(fronts, backs)

    def _added(self, by_front: Array, by_back: Array) -> Array:
        self.cells_tried += len(self.splits.front_of) // self._middle
        return by_front.take(self.splits.front_of) + by_back.take(self.splits.back_of)


def _over_stages(by_stage: Array, cells: Indices) -> Array:
    """By half: the sum of each stage's entry for its cell."""
    stages, cell_count = by_stage.shape
    sums: Array = by_stage.take(cells + cell_count * np.arange(stages)) @ np.ones(stages)
    return sums
