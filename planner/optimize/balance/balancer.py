"""Finds the fastest split of one layout that fits in memory, and proves how near the best it is.

The problem. A step lasts as long as the longest chain of dependent work in the schedule, its *critical path*. Which
chain that is depends on the split, and there are far too many chains to list.

The method is constraint generation. The length of any one path is linear in the stages' numbers of layers. So CP-SAT
minimises the longest of a few known paths, under each rank's memory limit (`formulation.py`). The simulator replays
the answer, which gives its true time and its critical path. That path joins the known ones, and the solver runs again.
Where few splits are worth a look, arrays that try them all stand in for CP-SAT (`listing.py`), or
narrow its task (`free_listing.py`, `free_stages.py`).

Why it is right. No step is shorter than any path through it, so the solver's optimum is a lower bound on every split.
Every time that is reported comes from the replay, and so does the check of memory. An answer that the solver took for
faster than it is cannot return, since its own critical path is now known. So the bound and the best time meet.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from planner.optimize.balance.free_listing import FreeListing, can_be_listed_freely
from planner.optimize.balance.free_stages import best_route, has_free_stages
from planner.optimize.balance.known_paths import KnownPaths
from planner.optimize.balance.listing import Listing, can_be_listed
from planner.optimize.balance.splits import SplitRules
from simulator.cost.table import END_OPTION, LayerRun, Split, Table, stage_runs
from simulator.schedules import Shape
from simulator.step.memory import peaks, stage_workspace
from simulator.step.pipeline import MOST_PERIODS, Path, shortened
from simulator.step.timing import time_step

if TYPE_CHECKING:
    from planner.optimize.balance.formulation import Formulation

ROUNDING = 1e-6  # the program's whole numbers lose about this share of a step
SAMPLE_REPLAYS = 4  # from a list that has no room for all splits
SOLVER_GAP_SHARE = 1 / 4  # of the gap, which one solve may leave open
# Work is counted in a way that does not depend on the machine. These turn the counts into rough CPU seconds.
WORK_S_PER_LISTING = 1e-3
WORK_S_PER_CELL = 1e-7
WORK_S_PER_REPLAYED_PASS = 1.2e-6
WORK_S_PER_STAGE_AND_SOLVE = 2e-4
WORK_S_PER_SOLVER_S = 3


class Budget(NamedTuple):
    """What one call of the balancer may spend."""

    rounds: int = 60
    solver_s: float = 0.5  # CP-SAT's deterministic seconds, for each round; 0: no solver
    deadline: float = math.inf  # on `time.monotonic`
    work_s: float = math.inf  # it may be passed by one round
    replays: int = 1000  # of listed splits
    solves_after_listing: bool = True  # if the list had no room for all splits


class Balanced(NamedTuple):
    split: Split | None  # None if nothing that fits was found below the cut-off
    step_s: float
    bound_s: float  # no split is faster; infinite if none fits


class Balancer:
    """Paths depend only on the schedule's shape, so those that one layout met start off the next."""

    def __init__(self) -> None:
        self._paths: dict[Shape, KnownPaths] = {}
        self.work_s = 0.0

    def balance(
        self,
        table: Table,
        limits_bytes: Sequence[float],
        rules: SplitRules,
        *,
        gap: float,
        cutoff_s: float = math.inf,
        known_bound_s: float = 0,
        sufficient_bound_s: float = math.inf,
        budget: Budget | None = None,
        use_listing: bool = True,
    ) -> Balanced:
        """Looks only for splits below `cutoff_s`.

        It ends when no split can beat the best by `gap`, when the bound reaches `sufficient_bound_s`, or when the
        budget is spent.
        """
        if not rules.allows_a_split(table.shape, len(table.layers)) or min(limits_bytes) <= table.buffer_bytes:
            return Balanced(None, math.inf, math.inf)

        if table.shape not in self._paths:
            self._paths[table.shape] = KnownPaths(table.shape)
        paths = self._paths[table.shape]
        rounds = _Rounds(table, limits_bytes, rules, paths, max(gap, ROUNDING), cutoff_s, budget or Budget())
        rounds.bound_s = known_bound_s
        needs_solver = True
        if use_listing and can_be_listed(table, rules):
            was_complete = rounds.with_listings(sufficient_bound_s)
            needs_solver = not was_complete and rounds.budget.solves_after_listing
        elif use_listing and can_be_listed_freely(table, rules):
            rounds.with_free_listing(sufficient_bound_s)
            needs_solver = False
        elif use_listing and has_free_stages(table, rules):
            rounds.with_free_stages()
            needs_solver = rounds.budget.solves_after_listing
        if needs_solver:
            rounds.with_solver(sufficient_bound_s)
        self.work_s += rounds.work_s
        return Balanced(rounds.best, rounds.best_s, min(rounds.bound_s, rounds.best_s))


@dataclass
class _Rounds:
    """One layout's best split and bound, as the rounds bring them together."""

    table: Table
    limits_bytes: Sequence[float]
    rules: SplitRules
    paths: KnownPaths  # which this adds to
    gap: float
    cutoff_s: float
    budget: Budget
    best: Split | None = None
    best_s: float = math.inf
    bound_s: float = 0
    work_s: float = 0

    @property
    def target_s(self) -> float:
        """Only a split below this is of interest."""
        return min(self.cutoff_s, self.best_s / (1 + self.gap))

    def is_done(self, sufficient_bound_s: float) -> bool:
        is_spent = self.work_s > self.budget.work_s or time.monotonic() > self.budget.deadline
        return is_spent or self.bound_s >= min(self.target_s, sufficient_bound_s)

    def with_listings(self, sufficient_bound_s: float) -> bool:
        """Returns whether a list had room for all splits.

        One that has not still gives a good split, and that split's time may make the next list complete.
        """
        replays = 0
        ceiling_s = None
        may_sample = self.budget.replays > 1
        while not self.is_done(sufficient_bound_s) and ceiling_s != self.target_s and replays < self.budget.replays:
            ceiling_s = self.target_s  # a new list is worth making only if the last one has lowered this
            paths = self.paths.for_listing()
            listing = Listing(self.table, self.limits_bytes, self.rules, ceiling_s, paths, may_sample=may_sample)
            may_sample = False
            self.work_s += WORK_S_PER_LISTING + WORK_S_PER_CELL * listing.cells_listed
            is_complete = listing.unlisted_bound_s >= ceiling_s
            most_replays = self.budget.replays if is_complete else min(self.budget.replays, replays + SAMPLE_REPLAYS)
            if listing.is_sample:
                ceiling_s = None
                most_replays = replays + 1
            while True:  # replay the most promising split, whose critical path then raises the others' bounds
                split, listed_bound_s = listing.take_best(self.target_s)
                self.bound_s = max(self.bound_s, min(listed_bound_s, listing.unlisted_bound_s))
                if split is None or (replays and self.is_done(math.inf)) or replays >= most_replays:
                    break
                listing.add_path(self._replay(split))
                replays += 1
            if is_complete:
                return True
        return False

    def with_free_listing(self, sufficient_bound_s: float) -> None:
        listing = FreeListing(self.table, self.limits_bytes, self.rules, self.paths.for_listing())
        self.work_s += WORK_S_PER_LISTING + WORK_S_PER_CELL * listing.cells_listed
        self.bound_s = max(self.bound_s, listing.bound_s)
        for replays in range(self.budget.replays):
            split = listing.take_best(self.target_s)
            if split is None or (replays and self.is_done(sufficient_bound_s)):
                break
            listing.add_path(self._replay(split))
            self.bound_s = max(self.bound_s, listing.bound_s)

        solved = set()
        while self.budget.solves_after_listing and not self.is_done(sufficient_bound_s):
            candidate, sizes = listing.lowest()
            if candidate in solved:  # the solver's budget did not suffice for it
                break
            solved.add(candidate)
            known = len(self.paths.critical)
            sized = replace(self, rules=self.rules._replace(sizes=sizes))
            sized.with_solver(math.inf)
            self.best = sized.best
            self.best_s = sized.best_s
            self.work_s = sized.work_s
            listing.raise_bound(candidate, sized.bound_s)
            for path in self.paths.critical[known:]:
                listing.add_path(path)
            self.bound_s = max(self.bound_s, listing.bound_s)

    def with_free_stages(self) -> None:
        route = best_route(self.table, self.limits_bytes, self.rules, self.target_s)
        self.work_s += WORK_S_PER_LISTING + WORK_S_PER_CELL * route.cells_tried
        self.bound_s = max(self.bound_s, route.bound_s)
        if route.split:
            self._replay(route.split)

    def with_solver(self, sufficient_bound_s: float) -> None:
        if self.is_done(sufficient_bound_s) or not self.budget.solver_s:
            return
        from planner.optimize.balance.formulation import Formulation  # most searches never need OR-Tools

        program = Formulation(self.table, self.limits_bytes, self.rules)
        for path in self.paths.for_solver():
            program.add_path(path)
        for _ in range(self.budget.rounds):
            solver_gap = SOLVER_GAP_SHARE * self.gap
            spent_s = program.solver_s
            split, proven_s = program.solve(self.target_s, solver_gap, self.budget.solver_s, self.budget.deadline)
            self.work_s += WORK_S_PER_SOLVER_S * (program.solver_s - spent_s)
            self.bound_s = max(self.bound_s, proven_s)
            self.work_s += WORK_S_PER_STAGE_AND_SOLVE * self.table.shape.stages
            if split is None:
                break
            path = self._replay(split)
            if self.is_done(sufficient_bound_s):
                break
            program.add_path(path)
            stages = stage_runs(self.table, split)
            for rank in overfull_ranks(self.table, self.limits_bytes, stages):
                _add_exact_workspaces(program, self.table, stages, rank)

    def _replay(self, split: Split) -> Path:
        """Keeps the split if it fits and is the fastest yet. Returns its critical path."""
        stages = stage_runs(self.table, split)
        # A split that is slower than the best needs no exact time.
        timing = time_step(self.table, stages, enough_s=self.best_s)
        self.work_s += (
            WORK_S_PER_REPLAYED_PASS * len(stages) * shortened(self.table.shape, MOST_PERIODS // 2).micro_batches
        )
        self.paths.add(timing.path)
        if timing.step_s < self.best_s and not overfull_ranks(self.table, self.limits_bytes, stages):
            self.best = split
            self.best_s = timing.step_s
        return timing.path


def overfull_ranks(table: Table, limits_bytes: Sequence[float], stages: list[list[LayerRun]]) -> list[int]:
    return [rank for rank, peak in enumerate(peaks(table, stages)) if peak.allocated_bytes > limits_bytes[rank]]


def _add_exact_workspaces(program: "Formulation", table: Table, stages: list[list[LayerRun]], rank: int) -> None:
    """The program took an overfull rank to fit, and workspace is the only term that it can count too low."""
    for stage in table.stages_by_rank[rank]:
        _, run = stage_workspace(table, stages[stage])
        if run and run.option != END_OPTION:  # the embedding's and the head's are exact already
            program.add_workspace_of(stage, run)
