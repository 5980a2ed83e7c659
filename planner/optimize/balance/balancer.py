"""Chooses layers and recompute per stage: solve, simulate the answer, add its critical path as a cut, repeat."""

import math
import time
from typing import NamedTuple

from planner.optimize.balance.formulation import Formulation
from planner.optimize.balance.splits import Freedom
from simulator.cost.table import Row, Split, Table, stage_runs, time_step
from simulator.schedules import Shape
from simulator.step.memory import peaks, stage_workspace
from simulator.step.pipeline import Path, busy_path

ROUNDING = 1e-6  # the model's whole numbers lose about this share of a step
KEPT_PATHS = 40
ROUND_EFFORT = 3e-4  # for each stage
SOLVER_EFFORT = 3  # for each of CP-SAT's deterministic seconds


class Effort(NamedTuple):
    rounds: int = 60
    solver_s: float = 0.5  # deterministic seconds, for each round
    deadline: float = math.inf  # on `time.monotonic`


class Balanced(NamedTuple):
    split: Split | None  # None if nothing that fits was found below the cut-off
    step_s: float
    bound_s: float  # no split is faster; infinite if none fits


class Balancer:
    """Critical paths depend only on the schedule's shape, so those of one layout start off the next."""

    def __init__(self) -> None:
        self._paths: dict[Shape, list[Path]] = {}
        self.effort = 0.0  # roughly CPU seconds, but the same in every run

    def balance(
        self,
        table: Table,
        limits_bytes: list[float],
        freedom: Freedom,
        *,
        gap: float,
        cutoff_s: float = math.inf,
        floor_s: float = 0,
        enough_s: float = math.inf,
        effort: Effort | None = None,
    ) -> Balanced:
        """Looks below `cutoff_s`, until no split can beat the best by `gap` or be faster than `enough_s`.

        `floor_s` is a bound that is already known.
        """
        shape, effort = table.shape, effort or Effort()
        ranges = freedom.size_ranges(shape, len(table.layers))
        if min(limits_bytes) <= table.buffer_bytes or any(least > most for least, most in ranges):
            return Balanced(None, math.inf, math.inf)
        model = Formulation(table, limits_bytes, freedom, _typical_s(table))
        known = self._paths.setdefault(shape, [])
        for path in (*(busy_path(shape, rank) for rank in range(shape.pp)), *known[-KEPT_PATHS:]):
            model.add_path(path)
        best, best_s, bound_s = None, math.inf, floor_s
        for _ in range(effort.rounds):
            target_s = min(cutoff_s, best_s / (1 + max(gap, ROUNDING)))
            if bound_s >= min(target_s, enough_s) or time.monotonic() > effort.deadline:
                break
            split, proven_s = model.solve(target_s, gap / 4, effort.solver_s, effort.deadline)
            bound_s = max(bound_s, proven_s)
            self.effort += ROUND_EFFORT * shape.stages
            if split is None:
                break
            stages = stage_runs(table, split)
            timing = time_step(table, stages)
            if timing.path not in known[-KEPT_PATHS:]:
                known.append(timing.path)
            model.add_path(timing.path)
            over = [rank for rank, peak in enumerate(peaks(table, stages)) if peak.allocated_bytes > limits_bytes[rank]]
            for stage in (stage for rank in over for stage in table.stages_by_rank[rank]):
                if (run := stage_workspace(table, stages[stage])[1]) and run.option >= 0:
                    model.add_workspace_of(stage, run)
            if not over and timing.step_s < best_s:
                best, best_s = split, timing.step_s
        self.effort += SOLVER_EFFORT * model.effort
        return Balanced(best, best_s, min(bound_s, best_s))


def _typical_s(table: Table) -> float:
    rows = [table.first, table.last, *(table.rows[kind] for kind in table.layers)]
    work_s = sum(row.under(-1).forward_s + row.under(-1).backward_s for row in rows) + sum(table.hops_s)
    tail_s = sum(row.tail_s for row in rows) / table.shape.pp + table.step_s
    return work_s * (1 + table.shape.micro_batches / table.shape.pp) + tail_s


def fits(table: Table, limits_bytes: list[float], split: Split) -> bool:
    by_rank = peaks(table, stage_runs(table, split))
    return all(peak.allocated_bytes <= limit for peak, limit in zip(by_rank, limits_bytes, strict=True))


def _slower_when_plain(row: Row, option: int) -> bool:
    """As when recompute spares a copy to the host."""
    cost, plain = row.options[option], row.under(-1)
    return cost is not None and (cost.forward_s < plain.forward_s or cost.backward_s < plain.backward_s)


def without_idle_recompute(table: Table, limits_bytes: list[float], freedom: Freedom, split: Split) -> Split:
    """Recompute off the critical path is free to the solver. Keep only what memory needs."""
    stages = list(range(len(split)))
    groups = {"stage": [[stage] for stage in stages], "rank": table.stages_by_rank}.get(freedom.granularity, [])
    for group in groups if freedom.counts is None else ():
        for option in range(len(split[0]) - 1):
            while most := max(split[stage][option] for stage in group):
                lighter = tuple(
                    (*counts[:option], most - 1, *counts[option + 1 : -1], counts[-1] + 1)
                    if stage in group and counts[option] == most
                    else counts
                    for stage, counts in enumerate(split)
                )
                # Moving a boundary shifts the later options onto other layers, which may lack them.
                if (len(table.rows) > 1 and len(split[0]) > 2) or not fits(table, limits_bytes, lighter):
                    break
                if any(_slower_when_plain(row, option) for row in table.rows):
                    break
                split = lighter
    return split
