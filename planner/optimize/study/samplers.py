"""The order in which layouts are tried."""

import math
from collections.abc import Callable, Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from planner.optimize.bounds.frontier import Frontier
from planner.optimize.study.findings import Findings
from planner.optimize.study.loop import Distributions, FiniteSampler, Parameters
from planner.optimize.study.parameters import parameters_of
from planner.optimize.study.records import TrialRecords, bound_in
from searchspaces.layouts import Layout, Layouts

# A trial need only show that its layout is this many times slower than its bound. Then the layout queues again.
PATIENCE = 1.02


class BestBoundSampler(FiniteSampler):
    """Branch and bound, as an Optuna sampler: it proposes the layout with the lowest lower bound.

    The frontier holds every layout that is still open, by itself or within a family, each under a bound. A trial either
    finds the layout's best split or raises its bound, and the layout goes back under the new bound. The sampler runs
    out when the lowest bound reaches the cut-off, and that is the proof of the gap: whatever is left cannot beat the
    best plan by more.

    Two kinds of layout are put off to a second round, and count in the bound meanwhile: those on which the solver gave
    up, and those that another process is trying. A journal has no heartbeat, so that process may have been killed.
    """

    def __init__(
        self,
        distributions: Distributions,
        frontier: Frontier,
        findings: Findings,
        records: TrialRecords,
        deadline: Callable[[], float],
    ) -> None:
        super().__init__(distributions)
        self._frontier = frontier
        self._findings = findings
        self._records = records
        self._deadline = deadline
        self._put_off: dict[Layout, float] = {}  # with their bounds
        self._proposed: tuple[Layout, float] | None = None
        self.second_round = False

    @property
    def bound_s(self) -> float:
        """No layout is faster, among those that might beat the best plan."""
        return min([self._frontier.bound_s, *self._put_off.values()])

    @property
    def sufficient_bound_s(self) -> float:
        """The trial of the last proposal may end once it has proven this."""
        assert self._proposed
        _, bound_s = self._proposed
        return PATIENCE * bound_s

    def propose(self, study: optuna.Study) -> Parameters | None:
        layout = self._first_open_layout(study)
        if layout is None and not self.second_round:
            self.second_round = True
            for put_off, bound_s in list(self._put_off.items()):
                self._frontier.push(bound_s, put_off, inherit=False)
                del self._put_off[put_off]
            layout = self._first_open_layout(study)
        if layout is None:
            return None
        self._proposed = (layout, self._frontier.bound_s)
        return parameters_of(layout)

    def _first_open_layout(self, study: optuna.Study) -> Layout | None:
        """It stays in the frontier until its trial has ended, so that an interrupt never loses its bound."""
        frontier = self._frontier
        while layout := frontier.peek(self._findings.cutoff_s, self._deadline()):
            running = self._records.catch_up(study)
            known = self._findings.by_layout.get(layout)
            if known and known.bound_s > frontier.bound_s:
                frontier.push(known.bound_s, layout)
            elif layout in running and not self.second_round:
                self._put_off[layout] = frontier.bound_s
            else:
                return layout
            frontier.pop()
        return None

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        assert self._proposed
        layout, old_bound_s = self._proposed
        new_bound_s = bound_in(trial)
        if new_bound_s >= min(self.sufficient_bound_s, self._findings.cutoff_s):
            self._frontier.push(new_bound_s, layout)
        else:  # the solver gave up
            self._put_off[layout] = max(old_bound_s, new_bound_s)
        self._frontier.pop()


class ExhaustiveSampler(FiniteSampler):
    """Proposes every legal layout once. It uses no bound, so it can check them."""

    def __init__(self, distributions: Distributions, layouts: Layouts) -> None:
        super().__init__(distributions)
        self._remaining = iter(layouts)
        self._least_bound_s = math.inf
        self._finished = False

    @property
    def bound_s(self) -> float:
        return self._least_bound_s if self._finished else 0

    def propose(self, study: optuna.Study) -> Parameters | None:
        layout = next(self._remaining, None)
        self._finished = layout is None
        return None if layout is None else parameters_of(layout)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._least_bound_s = min(self._least_bound_s, bound_in(trial))
