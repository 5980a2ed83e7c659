"""What a search has learnt so far."""

import math

from planner.optimize.objective import Solved
from searchspaces.layouts import Layout


class Findings:
    def __init__(self, gap: float) -> None:
        self.gap = gap
        self.by_layout: dict[Layout, Solved] = {}
        self.best: Solved | None = None

    @property
    def best_s(self) -> float:
        return self.best.step_s if self.best else math.inf

    @property
    def cutoff_s(self) -> float:
        """Only a plan below this would beat the best by more than the gap."""
        return self.best_s / (1 + self.gap)

    def record(self, solved: Solved) -> None:
        """A layout that is tried again keeps its fastest split and its highest bound."""
        if known := self.by_layout.get(solved.layout):
            faster = min(known, solved, key=lambda some: some.step_s)
            solved = faster._replace(bound_s=max(known.bound_s, solved.bound_s))
        self.by_layout[solved.layout] = solved
        if solved.step_s < self.best_s:
            self.best = solved
