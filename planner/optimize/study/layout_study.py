"""A search's trials as an Optuna study.

The sampler proposes a layout, the objective reads it from the trial's parameters, and the balancer finds its best
split. The trial's value is that split's step time. It is pruned if no split fits or none can win.
"""

from collections.abc import Callable

import optuna

from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Options
from planner.optimize.study.best_bound import BestBound
from planner.optimize.study.findings import Findings
from planner.optimize.study.loop import run_trials
from planner.optimize.study.parameters import LayoutParameters, nearest_layout
from planner.optimize.study.records import TrialRecords, claim
from planner.optimize.study.samplers import BestBoundSampler, ExhaustiveSampler
from planner.optimize.study.storage import open_study, opening, quiet
from searchspaces.layout import Layout
from simulator.errors import InputError

MOST_EXHAUSTIVE = 200_000


class LayoutStudy:
    def __init__(
        self, objective: Objective, options: Options, findings: Findings, order: BestBound | None, seed: int
    ) -> None:
        """Without an `order`, the options name the sampler."""
        self._layouts = objective.layouts
        with quiet(), opening(options.storage):
            self._study = open_study(options.storage, options.study, optuna.samplers.RandomSampler())
            claim(self._study, objective, options)
        self._parameters = LayoutParameters(self._layouts, self._study.get_trials(deepcopy=False))
        self._records = TrialRecords(objective, self._parameters, findings, shared=options.storage is not None)
        if order:
            self._study.sampler = BestBoundSampler(self._parameters, order, self._records)
        elif options.exhaustive:
            self._study.sampler = self._exhaustive_sampler()
        else:
            self._study.sampler = optuna.samplers.TPESampler(seed=seed)

    def _exhaustive_sampler(self) -> ExhaustiveSampler:
        size = self._layouts.size
        if size > MOST_EXHAUSTIVE:
            raise InputError(
                f"--exhaustive takes at most {MOST_EXHAUSTIVE:,} layouts, not {size:,}; pin some dimensions"
            )
        return ExhaustiveSampler(self._parameters, self._layouts)

    @property
    def bound_s(self) -> float:
        """What the trials alone prove, which is nothing unless they have covered every layout."""
        sampler = self._study.sampler
        return sampler.bound_s if isinstance(sampler, ExhaustiveSampler) else 0

    def run(
        self, solve: Callable[[Layout], Solved], should_stop: Callable[[], bool], after_each: Callable[[], None]
    ) -> None:
        def evaluate(trial: optuna.Trial) -> float | None:
            layout = self._layout_in(trial)
            if layout is None:
                return None
            solved = solve(layout)
            self._records.write(trial, solved)
            return solved.step_s if solved.strategy else None

        with quiet():
            self._records.catch_up(self._study)
            run_trials(self._study, self._parameters.distributions, evaluate, should_stop, after_each)

    def _layout_in(self, trial: optuna.Trial) -> Layout | None:
        layout = self._parameters.layout_in(trial.params)
        if not isinstance(self._study.sampler, optuna.samplers.TPESampler):
            return layout
        self._records.catch_up(self._study)
        return nearest_layout(self._layouts, layout)
