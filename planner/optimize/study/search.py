"""One search of one space, as an Optuna study.

A trial is one layout. The sampler proposes it, the objective reads it from the trial's parameters, and the balancer
finds its best split. The trial's value is that split's step time. It is pruned if no split fits or none can win.
"""

import math
import time

import optuna

from planner.optimize.balance.balancer import ROUNDING, Budget
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import OnProgress, Options, Progress
from planner.optimize.study.findings import Findings
from planner.optimize.study.loop import run_trials
from planner.optimize.study.parameters import distributions_of, layout_of, nearest_layout
from planner.optimize.study.records import TrialRecords, claim
from planner.optimize.study.samplers import BestBoundSampler, ExhaustiveSampler
from planner.optimize.study.storage import open_study
from simulator.errors import InputError

GAP_SAFETY = 0.999  # the search aims a little inside the gap, so that rounding never puts it outside
# With no limit given and the usual gap, a search ends after about this many CPU seconds, counted deterministically.
USUAL_WORK_S = 40
USUAL_BUDGET = Budget(rounds=30, solver_s=0.15)  # of one trial
THOROUGH_BUDGET = Budget(rounds=1000, solver_s=5)
THOROUGH_GAP = 0.002  # and below
SECOND_ROUND_BUDGETS = 8  # for a layout on which the solver gave up
TPE_TRIALS = 300
MOST_EXPANSIONS_FOR_A_GAP = 2000  # of families, when the sampler itself proves nothing
MOST_EXHAUSTIVE = 200_000


class LayoutSearch:
    def __init__(
        self, objective: Objective, options: Options, progress: OnProgress | None = None, seed: int = 0
    ) -> None:
        self.objective = objective
        self.frontier = Frontier(objective)
        self.findings = Findings(ROUNDING if options.exhaustive else max(ROUNDING, GAP_SAFETY * options.gap))
        self.trials = 0
        self.deadline = time.monotonic() + (options.time_limit_s or math.inf)
        self._options = options
        self._progress = progress
        self._tried_bound_s = math.inf  # of the layouts that `_bound_from_frontier` took out of the frontier
        self._distributions = distributions_of(objective.layouts)
        self._records = TrialRecords(objective, self.findings, shared=options.storage is not None)
        self._sampler = self._new_sampler(seed)
        self._study = open_study(options.storage, options.study, self._sampler)
        claim(self._study, objective, options)

    def _new_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        layouts = self.objective.layouts
        if self._options.exhaustive:
            if (size := layouts.size()) > MOST_EXHAUSTIVE:
                raise InputError(
                    f"--exhaustive takes at most {MOST_EXHAUSTIVE:,} layouts, not {size:,}; pin some dimensions"
                )
            return ExhaustiveSampler(self._distributions, layouts)
        if self._options.sampler == "tpe":
            return optuna.samplers.TPESampler(seed=seed)
        return BestBoundSampler(self._distributions, self.frontier, self.findings, self._records, self._deadline_now)

    def run(self) -> None:
        self._records.catch_up(self._study)
        run_trials(self._study, self._distributions, self._evaluate, self._should_stop, self._after_trial)
        if not isinstance(self._sampler, BestBoundSampler) and self.bound_s < self.findings.cutoff_s:
            self._bound_from_frontier()

    def _evaluate(self, trial: optuna.Trial) -> float | None:
        """The objective of every sampler."""
        solved = self._solve(trial)
        if solved is None:
            return None
        self._records.write(trial, solved)
        return solved.step_s if solved.strategy else None

    def _solve(self, trial: optuna.Trial) -> Solved | None:
        objective = self.objective
        findings = self.findings
        sampler = self._sampler
        if isinstance(sampler, BestBoundSampler):
            budget = self._budget(SECOND_ROUND_BUDGETS if sampler.second_round else 1)
            layout = layout_of(trial.params)
            return objective.solve(
                layout, findings.gap, findings.cutoff_s, budget, sufficient_bound_s=sampler.sufficient_bound_s
            )
        if isinstance(sampler, ExhaustiveSampler):
            layout = layout_of(trial.params)
            return objective.solve(layout, findings.gap, findings.cutoff_s, self._budget(), use_bounds=False)

        self._records.catch_up(self._study)
        nearest = nearest_layout(objective.layouts, trial.params)
        if nearest is None:
            return None
        if nearest in findings.by_layout:
            return findings.by_layout[nearest]
        return objective.solve(nearest, findings.gap, findings.cutoff_s, self._budget())

    def _budget(self, multiple: int = 1) -> Budget:
        budget = USUAL_BUDGET if self.findings.gap > THOROUGH_GAP else THOROUGH_BUDGET
        return Budget(multiple * budget.rounds, multiple * budget.solver_s, self._deadline_now())

    def _after_trial(self) -> None:
        self.trials += 1
        if self._progress:
            self._progress(Progress(self.trials, self.findings.best_s, self.bound_s))

    def _bound_from_frontier(self) -> None:
        """Sampling proves nothing, so the gap comes from the bounds of the families that stand first."""
        frontier = self.frontier
        tried = self.findings.by_layout
        while (first := frontier.peek(self.findings.cutoff_s, budget=MOST_EXPANSIONS_FOR_A_GAP)) and first in tried:
            self._tried_bound_s = min(self._tried_bound_s, max(frontier.bound_s, tried[first].bound_s))
            frontier.pop()

    @property
    def bound_s(self) -> float:
        """No plan in the space is faster."""
        if isinstance(self._sampler, BestBoundSampler):
            bound_s = self._sampler.bound_s
        else:
            bound_s = min(self.frontier.bound_s, self._tried_bound_s)
        if isinstance(self._sampler, ExhaustiveSampler):
            bound_s = max(bound_s, self._sampler.bound_s)
        return min(self.findings.best_s, bound_s)

    def _deadline_now(self) -> float:
        """A search with no plan yet goes on: an answer that is late is more use than none."""
        return self.deadline if self.findings.best else math.inf

    def _should_stop(self) -> bool:
        return self.out_of_time or self.out_of_trials or self._out_of_work

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline_now()

    @property
    def out_of_trials(self) -> bool:
        usual = TPE_TRIALS if self._options.sampler == "tpe" else math.inf
        return self.trials >= (self._options.trials or usual)

    @property
    def _out_of_work(self) -> bool:
        options = self._options
        has_own_limit = options.time_limit_s or options.trials or options.gap < Options.gap
        if has_own_limit or not isinstance(self._sampler, BestBoundSampler):
            return False
        return self.findings.best is not None and self.objective.work_s > USUAL_WORK_S
