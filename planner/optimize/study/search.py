"""One search of one space, as an Optuna study.

A trial is one layout. The sampler proposes it, the objective reads it from the trial's parameters, and the balancer
finds its best split. The trial's value is that split's step time. It is pruned if no split fits or none can win.
"""

import math
import time
from collections.abc import Callable

import optuna

from planner.optimize.balance.balancer import ROUNDING, Budget
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.nearest import leanest_layouts
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import OnProgress, Options, Progress
from planner.optimize.study.findings import Findings
from planner.optimize.study.loop import run_trials
from planner.optimize.study.parameters import LayoutParameters, nearest_layout
from planner.optimize.study.records import TrialRecords, claim
from planner.optimize.study.samplers import BestBoundSampler, ExhaustiveSampler
from planner.optimize.study.storage import open_study, opening
from simulator.errors import InputError

GAP_SAFETY = 0.999  # the search aims a little inside the gap, so that rounding never puts it outside
SMALLEST_GAP = 1.5 * ROUNDING
# With no limit given and the usual gap, a search ends after about this many CPU seconds, counted deterministically.
USUAL_WORK_S = 20
# For a layout's first trial, and after each that spent its budget.
BUDGETS = (
    Budget(rounds=10, solver_s=0.1, work_s=0.2, replays=4, solves_after_listing=False),
    Budget(rounds=30, solver_s=0.15, work_s=0.8, replays=40),
    Budget(rounds=240, solver_s=1.2, work_s=4, replays=1000),
)
THOROUGH_BUDGET = Budget(rounds=1000, solver_s=20, replays=100_000)  # a last one, for a small gap
THOROUGH_GAP = 0.002
TPE_TRIALS = 300
MOST_EXPANSIONS_FOR_A_GAP = 2000  # of the frontier, when the sampler itself proves nothing
MOST_EXHAUSTIVE = 200_000


class LayoutSearch:
    def __init__(
        self, objective: Objective, options: Options, progress: OnProgress | None = None, seed: int = 0
    ) -> None:
        gap = SMALLEST_GAP if options.exhaustive else max(SMALLEST_GAP, GAP_SAFETY * options.gap)
        self.objective = objective
        self.frontier = Frontier(objective)
        self.findings = Findings(gap)
        self.trials = 0
        self.deadline = time.monotonic() + (options.time_limit_s or math.inf)
        self.options = options
        self._progress = progress
        self._also_stop: Callable[[], bool] = lambda: False
        self._budgets = (*BUDGETS, THOROUGH_BUDGET) if gap <= THOROUGH_GAP else BUDGETS
        self._tried_bound_s = math.inf  # of the layouts that `_bound_from_frontier` took out of the frontier

        with opening(options.storage):
            self._study = open_study(options.storage, options.study, optuna.samplers.RandomSampler())
            claim(self._study, objective, options)
        self._parameters = LayoutParameters(objective.layouts, self._study.get_trials(deepcopy=False))
        self._records = TrialRecords(objective, self._parameters, self.findings, shared=options.storage is not None)
        self._study.sampler = self._new_sampler(seed)

    def _new_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        layouts = self.objective.layouts
        if self.options.exhaustive:
            if layouts.size > MOST_EXHAUSTIVE:
                raise InputError(
                    f"--exhaustive takes at most {MOST_EXHAUSTIVE:,} layouts, not {layouts.size:,}; pin some dimensions"
                )
            return ExhaustiveSampler(self._parameters, layouts)
        if self.options.sampler == "tpe":
            return optuna.samplers.TPESampler(seed=seed)
        return BestBoundSampler(
            self._parameters,
            self.objective,
            self.frontier,
            self.findings,
            self._records,
            self._should_stop,
            most_failures=len(self._budgets) - 1,
        )

    def run(self, also_stop: Callable[[], bool] = lambda: False) -> None:
        """It may be called again, and then goes on."""

        self._also_stop = also_stop
        self._records.catch_up(self._study)
        run_trials(self._study, self._parameters.distributions, self._evaluate, self._should_stop, self._after_trial)
        if not self.branches_and_bounds and self.bound_s < self.findings.cutoff_s:
            self._bound_from_frontier()
        if self.findings.best is None and not self.nothing_fits and not self.out_of_trials:
            self._try_the_leanest()

    def _try_the_leanest(self) -> None:
        """Where only slow layouts fit, their turn may never come."""
        for layout in leanest_layouts(self.objective):
            self.findings.record(self.objective.solve(layout, self.findings.trial_gap, budget=self._budget(0)))
            if self.findings.best:
                return

    @property
    def branches_and_bounds(self) -> bool:
        return isinstance(self._study.sampler, BestBoundSampler)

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
        sampler = self._study.sampler
        layout = self._parameters.layout_in(trial.params)
        if isinstance(sampler, BestBoundSampler):
            proposal = sampler.proposal
            budget = self._budget(proposal.failures)
            return objective.solve(
                layout, findings.trial_gap, findings.cutoff_s, budget, sufficient_bound_s=proposal.sufficient_bound_s
            )
        if isinstance(sampler, ExhaustiveSampler):
            return objective.solve(layout, findings.trial_gap, findings.cutoff_s, self._budget(-1), use_bounds=False)

        self._records.catch_up(self._study)
        nearest = nearest_layout(objective.layouts, layout)
        if nearest is None:
            return None
        if nearest in findings.by_layout:
            return findings.by_layout[nearest]
        return objective.solve(nearest, findings.trial_gap, findings.cutoff_s, self._budget(1))

    def _budget(self, level: int) -> Budget:
        return self._budgets[level]._replace(deadline=self._deadline_now())

    def _after_trial(self) -> None:
        self.trials += 1
        if self._progress:
            self._progress(Progress(self.trials, self.findings.best_s, self.bound_s))

    def _bound_from_frontier(self) -> None:
        """Sampling proves nothing, so the gap comes from the bounds of the families that stand first."""
        frontier = self.frontier
        tried = self.findings.by_layout
        while (first := frontier.peek(self.findings.cutoff_s, expansions=MOST_EXPANSIONS_FOR_A_GAP)) and first in tried:
            self._tried_bound_s = min(self._tried_bound_s, max(frontier.first_bound_s, tried[first].bound_s))
            frontier.pop()

    @property
    def bound_s(self) -> float:
        """No plan in the space is faster."""
        sampler = self._study.sampler
        if isinstance(sampler, BestBoundSampler):
            open_s = sampler.bound_s
        else:
            open_s = min(self.frontier.first_bound_s, self._tried_bound_s)
        bound_s = min(self.findings.best_s, open_s)
        if isinstance(sampler, ExhaustiveSampler):
            return max(bound_s, min(self.findings.best_s, sampler.bound_s))
        return bound_s

    def gap_of(self, step_s: float, bound_s: float | None = None) -> float:
        """By what share a plan in the space may be faster than this time."""
        return round(max(0, step_s / max(bound_s or self.bound_s, 1e-9) - 1), 5)

    @property
    def is_proven(self) -> bool:
        answer = self.findings.answer
        return answer is not None and answer.step_s <= self.bound_s * (1 + self.options.gap + 2 * ROUNDING)

    @property
    def nothing_fits(self) -> bool:
        """Whether that is proven. A search that was stopped may have no plan, although one exists."""
        return self.findings.best is None and self.bound_s == math.inf

    def _should_stop(self) -> bool:
        return self.out_of_time or self.out_of_trials or self._out_of_work or self._also_stop()

    def _deadline_now(self) -> float:
        """A search with no plan yet goes on: an answer that is late is more use than none."""
        return self.deadline if self.findings.best else math.inf

    @property
    def work_s(self) -> float:
        return self.objective.work_s + self.frontier.work_s

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline_now()

    @property
    def out_of_trials(self) -> bool:
        usual = TPE_TRIALS if self.options.sampler == "tpe" else math.inf
        return self.trials >= (self.options.trials or usual)

    @property
    def _out_of_work(self) -> bool:
        options = self.options
        has_own_limit = options.time_limit_s or options.trials or options.gap < Options.gap
        if has_own_limit or not self.branches_and_bounds:
            return False
        return self.work_s > USUAL_WORK_S
