"""Finds the fastest split of one layout that fits in memory, and proves how near the best it is.

The problem. A step lasts as long as the longest chain of dependent work in the schedule, its *critical path*. Which
chain that is depends on the split, and there are far too many chains to list.

The method is constraint generation. The length of any one path is linear in the stages' numbers of layers. So CP-SAT
minimises the longest of a few known paths, under each rank's memory limit (`formulation.py`). The simulator replays
the answer, which gives its true time and its critical path. That path joins the known ones, and the solver runs again.

Why it is right. No step is shorter than any path through it, so the solver's optimum is a lower bound on every split.
Every time that is reported comes from the replay, and so does the check of memory. An answer that the solver took for
faster than it is cannot return, since its own critical path is now known. So the bound and the best time meet.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from planner.optimize.balance.formulation import PLAIN, Formulation
from planner.optimize.balance.splits import SplitRules
from simulator.cost.table import LayerRun, Split, Table, stage_runs
from simulator.schedules import Shape
from simulator.step.memory import peaks, stage_workspace
from simulator.step.pipeline import Path, busy_path
from simulator.step.timing import time_step

ROUNDING = 1e-6  # the program's whole numbers lose about this share of a step
KEPT_PATHS = 40  # of each schedule, for the next layout
SOLVER_GAP_SHARE = 1 / 4  # of the gap, which one solve may leave open
# Work is counted in a way that does not depend on the machine. These turn the counts into rough CPU seconds.
WORK_S_PER_STAGE_AND_ROUND = 3e-4
WORK_S_PER_SOLVER_S = 3


class Budget(NamedTuple):
    """What one call of the balancer may spend."""

    rounds: int = 60
    solver_s: float = 0.5  # CP-SAT's deterministic seconds, for each round
    deadline: float = math.inf  # on `time.monotonic`


class Balanced(NamedTuple):
    split: Split | None  # None if nothing that fits was found below the cut-off
    step_s: float
    bound_s: float  # no split is faster; infinite if none fits


class Balancer:
    """Paths depend only on the schedule's shape, so those that one layout met start off the next."""

    def __init__(self) -> None:
        self._paths: dict[Shape, list[Path]] = {}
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
    ) -> Balanced:
        """Looks only for splits below `cutoff_s`.

        It ends when no split can beat the best by `gap`, when the bound reaches `sufficient_bound_s`, or when the
        budget is spent.
        """
        shape = table.shape
        budget = budget or Budget()
        has_no_split = any(size.least > size.most for size in rules.size_ranges(shape, len(table.layers)))
        if has_no_split or min(limits_bytes) <= table.buffer_bytes:
            return Balanced(None, math.inf, math.inf)

        program = Formulation(table, limits_bytes, rules)
        known_paths = self._paths.setdefault(shape, [])
        for rank in range(shape.pp):
            program.add_path(busy_path(shape, rank))
        for path in known_paths[-KEPT_PATHS:]:
            program.add_path(path)

        best = None
        best_s = math.inf
        bound_s = known_bound_s
        for _ in range(budget.rounds):
            target_s = min(cutoff_s, best_s / (1 + max(gap, ROUNDING)))
            if bound_s >= min(target_s, sufficient_bound_s) or time.monotonic() > budget.deadline:
                break
            split, proven_s = program.solve(target_s, SOLVER_GAP_SHARE * gap, budget.solver_s, budget.deadline)
            bound_s = max(bound_s, proven_s)
            self.work_s += WORK_S_PER_STAGE_AND_ROUND * shape.stages
            if split is None:
                break

            stages = stage_runs(table, split)
            timing = time_step(table, stages)
            if timing.path not in known_paths[-KEPT_PATHS:]:
                known_paths.append(timing.path)
            program.add_path(timing.path)
            overfull = overfull_ranks(table, limits_bytes, stages)
            for rank in overfull:
                _add_exact_workspaces(program, table, stages, rank)
            if not overfull and timing.step_s < best_s:
                best = split
                best_s = timing.step_s
        self.work_s += WORK_S_PER_SOLVER_S * program.solver_s
        return Balanced(best, best_s, min(bound_s, best_s))


def overfull_ranks(table: Table, limits_bytes: Sequence[float], stages: list[list[LayerRun]]) -> list[int]:
    return [rank for rank, peak in enumerate(peaks(table, stages)) if peak.allocated_bytes > limits_bytes[rank]]


def _add_exact_workspaces(program: Formulation, table: Table, stages: list[list[LayerRun]], rank: int) -> None:
    """The program took an overfull rank to fit, and workspace is the only term that it can count too low."""
    for stage in table.stages_by_rank[rank]:
        _, run = stage_workspace(table, stages[stage])
        if run and run.option != PLAIN:  # the embedding's and the head's are exact already
            program.add_workspace_of(stage, run)
