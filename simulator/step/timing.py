"""The time of a step: the pipeline, then the slowest rank's gradient sync and optimizer step."""

import math
from typing import NamedTuple

from simulator.cost.table import LayerRun, Table, durations
from simulator.step.pipeline import Path, critical_path


class Timing(NamedTuple):
    pipeline_s: float
    tails_s: list[float]  # by rank
    step_s: float
    path: Path


def time_step(
    table: Table, stages: list[list[LayerRun]], path: Path | None = None, enough_s: float = math.inf
) -> Timing:
    """`path` is the critical path, where the caller knows it. `enough_s` is that of `critical_path`."""
    durations_s = durations(table, stages)
    path = path or critical_path(table.shape, durations_s, table.hops_s, enough_s)
    pipeline_s = path.length_s(durations_s, table.hops_s)
    tails_s = []
    for own_stages in table.stages_by_rank:
        tails_s.append(sum(run.layers * run.row.tail_s for stage in own_stages for run in stages[stage]))
    return Timing(pipeline_s, tails_s, pipeline_s + max(tails_s) + table.step_s, path)
