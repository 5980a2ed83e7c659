"""What a search has learnt so far."""

import math

from planner.optimize.objective import Solved
from searchspaces.layout import Layout

TIE_SHARE = 0.7  # of the gap, which a simpler plan may give away; the proof must make do with the rest
INSIDE = 0.999  # of a gap, so that rounding never leaves a bound just short of the cut-off


class Findings:
    def __init__(self, gap: float) -> None:
        self._gap = gap
        self.by_layout: dict[Layout, Solved] = {}
        self.best: Solved | None = None
        self.favourite: Solved | None = None  # a simpler plan that is about as fast

    @property
    def best_s(self) -> float:
        return self.best.step_s if self.best else math.inf

    @property
    def tie_s(self) -> float:
        """A plan up to this is as good as the best."""
        return self.best_s * (1 + TIE_SHARE * self._gap)

    @property
    def answer(self) -> Solved | None:
        if self.favourite and self.favourite.step_s <= self.tie_s:
            return self.favourite
        return self.best

    @property
    def cutoff_s(self) -> float:
        """Only a plan below this would beat the answer by more than the gap."""
        answer = self.answer
        return answer.step_s / (1 + self._gap) if answer else math.inf

    @property
    def trial_gap(self) -> float:
        """With this gap, a trial proves the cut-off even for a layout that is as fast as the best."""
        ratio = self.best_s / self.cutoff_s if self.best else 1 + self._gap
        return (ratio - 1) * INSIDE

    def record(self, solved: Solved) -> None:
        """A layout that is tried again keeps its fastest split and its highest bound."""
        if known := self.by_layout.get(solved.layout):
            faster = min(known, solved, key=lambda some: some.step_s)
            solved = faster._replace(bound_s=max(known.bound_s, solved.bound_s))
        self.by_layout[solved.layout] = solved
        if solved.step_s < self.best_s:
            self.best = solved
