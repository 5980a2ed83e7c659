"""One search of one space. A trial is one layout, whose best split the balancer finds.

Trials go through an Optuna study if that has a use: to keep them, to share them, or for one of its samplers.
"""

import math
import time
from collections.abc import Callable

from planner.optimize.balance.balancer import ROUNDING, Budget
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import OnProgress, Options, Progress
from planner.optimize.study.best_bound import BestBound
from planner.optimize.study.findings import Findings
from searchspaces.layout import Layout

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

        self._order = None
        if options.sampler == "bound" and not options.exhaustive:
            most_failures = len(self._budgets) - 1
            self._order = BestBound(objective, self.frontier, self.findings, self._should_stop, most_failures)
        self._study = None
        if options.storage is not None or self._order is None:
            from planner.optimize.study.layout_study import LayoutStudy  # Optuna takes long to import

            self._study = LayoutStudy(objective, options, self.findings, self._order, seed)

    def run(self, also_stop: Callable[[], bool] = lambda: False) -> None:
        """It may be called again, and then goes on."""
        self._also_stop = also_stop
        if self._study:
            self._study.run(self._solve, self._should_stop, self._after_trial)
        elif self._order:
            self._run_in_order(self._order)
        if not self.branches_and_bounds and self.bound_s < self.findings.cutoff_s:
            self._bound_from_frontier()
        if self.findings.best is None and not self.nothing_fits and not self.out_of_trials:
            self._try_the_leanest()

    def _run_in_order(self, order: BestBound) -> None:
        while not self._should_stop() and (layout := order.propose()):
            solved = self._solve(layout)
            self.findings.record(solved)
            order.report(solved.bound_s)
            self._after_trial()

    def _try_the_leanest(self) -> None:
        """Where only slow layouts fit, their turn may never come."""
        from planner.optimize.nearest import leanest_layouts  # few searches get here

        for layout in leanest_layouts(self.objective):
            self.findings.record(self.objective.solve(layout, self.findings.trial_gap, budget=self._budget(0)))
            if self.findings.best:
                return

    @property
    def branches_and_bounds(self) -> bool:
        return self._order is not None

    def _solve(self, layout: Layout) -> Solved:
        objective = self.objective
        findings = self.findings
        if self._order:
            proposal = self._order.proposal
            budget = self._budget(proposal.failures)
            return objective.solve(
                layout, findings.trial_gap, findings.cutoff_s, budget, sufficient_bound_s=proposal.sufficient_bound_s
            )
        if self.options.exhaustive:
            return objective.solve(layout, findings.trial_gap, findings.cutoff_s, self._budget(-1), use_bounds=False)
        if layout in findings.by_layout:
            return findings.by_layout[layout]
        return objective.solve(layout, findings.trial_gap, findings.cutoff_s, self._budget(1))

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
        if self._order:
            return min(self.findings.best_s, self._order.bound_s)
        assert self._study
        open_s = min(self.frontier.first_bound_s, self._tried_bound_s)
        return min(self.findings.best_s, max(open_s, self._study.bound_s))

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
