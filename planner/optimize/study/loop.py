"""Runs the trials of one search, and keeps the books on its best plan and its lower bound."""

import math
import time

import optuna

from planner.optimize.balance.balancer import ROUNDING, Effort
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import OnProgress, Options, Progress
from planner.optimize.study.samplers import OrderedSampler, nearest_layout
from planner.optimize.study.storage import Journal, distributions
from searchspaces.layouts import Layout
from simulator.errors import InputError

# A trial need only show that its layout is this much slower than its bound. Then the layout queues again.
PATIENCE = 1.02
# With no limit given and the usual gap, a search ends after about this many CPU seconds, counted deterministically.
USUAL_EFFORT = 40
RETRY_EFFORT = 8  # times the usual, for the layouts on which the solver gave up
TPE_TRIALS = 300
TPE_BOUND_EXPANSIONS = 2000
MOST_EXHAUSTIVE = 200_000


class Study:
    def __init__(
        self, objective: Objective, options: Options, progress: OnProgress | None = None, seed: int = 0
    ) -> None:
        self.objective, self.frontier, self._options, self._progress = objective, Frontier(objective), options, progress
        self.results: dict[Layout, Solved] = {}
        self.best: Solved | None = None
        self.trials = 0
        self.deadline = time.monotonic() + (options.time_limit_s or math.inf)
        self._gap = ROUNDING if options.exhaustive else max(ROUNDING, 0.999 * options.gap)
        self._most_trials = options.trials or (TPE_TRIALS if options.sampler == "tpe" else math.inf)
        self._set_aside: dict[Layout, float] = {}  # bounds of layouts that have left the frontier unsettled
        self._proven_s, self._persistence = 0.0, 1
        self._space = distributions(objective.layouts)
        self._ordered = OrderedSampler(self._space)
        sampler = optuna.samplers.TPESampler(seed=seed) if options.sampler == "tpe" else self._ordered
        self._journal = Journal(objective, options, sampler)

    @property
    def best_s(self) -> float:
        return self.best.step_s if self.best else math.inf

    @property
    def bound_s(self) -> float:
        """No plan in the space is faster."""
        return min(self.best_s, max(self._proven_s, min([self.frontier.bound_s, *self._set_aside.values()])))

    @property
    def _cutoff_s(self) -> float:
        return self.best_s / (1 + self._gap)

    @property
    def out_of_time(self) -> bool:
        """A search with no plan yet goes on: an answer that is late is more use than none."""
        return self.best is not None and time.monotonic() > self.deadline

    @property
    def out_of_trials(self) -> bool:
        return self.trials >= self._most_trials

    @property
    def out_of_effort(self) -> bool:
        options = self._options
        limited = options.time_limit_s or options.trials or options.exhaustive or options.gap < Options.gap
        return not limited and self.best is not None and self.objective.effort > USUAL_EFFORT

    def run(self) -> None:
        self._catch_up()
        if self._options.exhaustive:
            self._try_all()
        elif self._options.sampler == "tpe":
            self._sample()
        else:
            self._best_bound_first(leave_to_others=True)
            # A journal has no heartbeat, so a trial that is still running may belong to a killed process.
            for layout, bound_s in list(self._set_aside.items()):
                self.frontier.push(bound_s, layout, inherit=False)
                del self._set_aside[layout]
            self._persistence = RETRY_EFFORT
            self._best_bound_first(leave_to_others=False)

    def _best_bound_first(self, *, leave_to_others: bool) -> None:
        frontier = self.frontier
        while not (self.out_of_trials or self.out_of_effort) and (
            layout := frontier.peek(self._cutoff_s, self.deadline if self.best else math.inf)
        ):
            bound_s = frontier.bound_s
            self._catch_up()
            if (known := self.results.get(layout)) and known.bound_s > bound_s:
                frontier.push(known.bound_s, layout)
            elif leave_to_others and layout in self._journal.running:
                self._set_aside[layout] = bound_s
            else:
                solved = self._trial(layout, enough_s=PATIENCE * bound_s)
                if solved.bound_s >= min(PATIENCE * bound_s, self._cutoff_s):
                    frontier.push(solved.bound_s, layout)
                else:  # the solver gave up, so its bound stays in the gap
                    self._set_aside[layout] = max(bound_s, solved.bound_s)
            frontier.pop()

    def _try_all(self) -> None:
        layouts = self.objective.layouts
        if (size := layouts.size()) > MOST_EXHAUSTIVE:
            raise InputError(
                f"--exhaustive takes at most {MOST_EXHAUSTIVE:,} layouts, not {size:,}; pin some dimensions"
            )
        bound_s = math.inf
        for layout in layouts:
            if self.out_of_time or self.out_of_trials:
                self.frontier.peek(self._cutoff_s, budget=TPE_BOUND_EXPANSIONS)
                return
            bound_s = min(bound_s, self._trial(layout, use_bounds=False).bound_s)
        self._proven_s = bound_s

    def _sample(self) -> None:
        while not (self.out_of_time or self.out_of_trials):
            self._catch_up()
            trial = self._journal.study.ask(self._space)
            if (layout := nearest_layout(self.objective.layouts, trial.params)) is None:
                self._journal.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                self.trials += 1
                continue
            self._finish(
                trial,
                self.results.get(layout) or self.objective.solve(layout, self._gap, self._cutoff_s, self._effort()),
            )
        # Sampling proves nothing, so the gap comes from the bounds of the families that stand first.
        while (first := self.frontier.peek(self._cutoff_s, budget=TPE_BOUND_EXPANSIONS)) and first in self.results:
            self._set_aside[first] = max(self.frontier.bound_s, self.results[first].bound_s)
            self.frontier.pop()

    def _effort(self) -> Effort:
        rounds, solver_s = (30, 0.15) if self._gap > 0.002 else (1000, 5)
        return Effort(
            rounds * self._persistence, solver_s * self._persistence, self.deadline if self.best else math.inf
        )

    def _trial(self, layout: Layout, *, use_bounds: bool = True, enough_s: float = math.inf) -> Solved:
        self._ordered.upcoming = layout
        trial = self._journal.study.ask(self._space)
        solved = self.objective.solve(
            layout, self._gap, self._cutoff_s, self._effort(), use_bounds=use_bounds, enough_s=enough_s
        )
        self._finish(trial, solved)
        return solved

    def _finish(self, trial: optuna.Trial, solved: Solved) -> None:
        self.record(solved)
        self._journal.finish(trial, solved)
        self.trials += 1
        if self._progress:
            self._progress(Progress(self.trials, self.best_s, self.bound_s))

    def _catch_up(self) -> None:
        for solved in self._journal.news():
            self.record(solved)

    def record(self, solved: Solved) -> None:
        if known := self.results.get(solved.layout):
            faster = min(known, solved, key=lambda some: some.step_s)
            solved = faster._replace(bound_s=max(known.bound_s, solved.bound_s))
        self.results[solved.layout] = solved
        if solved.step_s < self.best_s:
            self.best = solved
