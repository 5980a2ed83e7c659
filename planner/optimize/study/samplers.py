"""The order in which layouts are tried, as Optuna samplers."""

import math
from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from planner.optimize.study.best_bound import BestBound
from planner.optimize.study.loop import FiniteSampler, Parameters
from planner.optimize.study.parameters import LayoutParameters
from planner.optimize.study.records import TrialRecords, bound_in
from searchspaces.layouts import Layouts


class BestBoundSampler(FiniteSampler):
    """Proposes what `BestBound` does, and tells it of the trials that other processes share."""

    def __init__(self, parameters: LayoutParameters, order: BestBound, records: TrialRecords) -> None:
        super().__init__(parameters.distributions)
        self._parameters = parameters
        self._order = order
        self._records = records

    def propose(self, study: optuna.Study) -> Parameters | None:
        layout = self._order.propose(lambda: self._records.catch_up(study))
        return None if layout is None else self._parameters.of(layout)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._order.report(bound_in(trial))


class ExhaustiveSampler(FiniteSampler):
    """Proposes every legal layout once. It uses no bound, so it can check them."""

    def __init__(self, parameters: LayoutParameters, layouts: Layouts) -> None:
        super().__init__(parameters.distributions)
        self._parameters = parameters
        self._remaining = iter(layouts)
        self._least_bound_s = math.inf
        self._finished = False

    @property
    def bound_s(self) -> float:
        return self._least_bound_s if self._finished else 0

    def propose(self, study: optuna.Study) -> Parameters | None:
        layout = next(self._remaining, None)
        self._finished = layout is None
        return None if layout is None else self._parameters.of(layout)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._least_bound_s = min(self._least_bound_s, bound_in(trial))
