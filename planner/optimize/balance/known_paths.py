"""The paths through one shape of schedule that the balancer knows. No step is shorter than any of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array
from simulator.schedules import Shape
from simulator.step.pipeline import Path, busy_path

PATHS_FOR_SOLVER = 40  # the latest critical ones
PATHS_FOR_LISTING = 200


class Visits(NamedTuple):
    """`Path`, with a row for each of several."""

    slots: Array
    links: Array

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Visits":
        return cls(np.array([path.slots for path in paths]), np.array([path.links for path in paths]))


class KnownPaths:
    """Each rank's `busy_path`, and the critical paths that replays have found."""

    def __init__(self, shape: Shape) -> None:
        self._busy = _busy_paths(shape)
        self.critical: list[Path] = []
        self._visits = Visits.of(self._busy)
        self._in_visits = 0  # of the critical paths

    def add(self, path: Path) -> None:
        if path not in self.critical[-PATHS_FOR_SOLVER:]:
            self.critical.append(path)

    def for_solver(self) -> list[Path]:
        return [*self._busy, *self.critical[-PATHS_FOR_SOLVER:]]

    def for_listing(self) -> Visits:
        """The arrays are kept, as making them anew would take longer than most listings."""
        if new_paths := self.critical[self._in_visits :]:
            self._visits = Visits._make(map(self._extended, self._visits, Visits.of(new_paths)))
            self._in_visits = len(self.critical)
        return self._visits

    def _extended(self, rows: Array, new_rows: Array) -> Array:
        critical = np.vstack([rows[len(self._busy) :], new_rows])
        return np.vstack([rows[: len(self._busy)], critical[-PATHS_FOR_LISTING:]])


@lru_cache(maxsize=256)
def _busy_paths(shape: Shape) -> list[Path]:
    return [busy_path(shape, rank) for rank in range(shape.pp)]
