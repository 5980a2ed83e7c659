"""The balancer's whole view of a layout: layer kind x recompute option -> time and bytes."""

from collections.abc import Iterator
from typing import NamedTuple

from simulator.schedules import SCHEDULES, Shape, stages_by_rank
from simulator.step.pipeline import Path, critical_path


class Pass(NamedTuple):
    """One micro-batch through one layer, under one recompute option."""

    forward_s: float
    backward_s: float  # with recompute and the weights' gradients
    saved_bytes: float
    workspace_bytes: float = 0  # needed above the saved bytes while its backward runs
    weight_s: float = 0  # the part of `backward_s` that a schedule may put off
    host_bytes: float = 0  # saved in host memory


class Row(NamedTuple):
    """A layer kind. An option that it lacks is None."""

    name: str
    options: tuple[Pass | None, ...]
    static_bytes: float
    update_bytes: float = 0  # alive only during the optimizer step
    tail_s: float = 0  # gradient sync and the optimizer, once a step

    def under(self, option: int) -> Pass:
        chosen = self.options[option]
        assert chosen is not None
        return chosen


# For each stage, how many of its layers take each option. They are taken in that order; the last is the plain one.
Split = tuple[tuple[int, ...], ...]


class Table(NamedTuple):
    shape: Shape
    rows: tuple[Row, ...]
    layers: tuple[int, ...]  # the row of each layer, in model order
    first: Row  # rides on the first stage, with its plain option
    last: Row  # and on the last
    hops_s: tuple[float, ...]  # transfer after each stage but the last
    pass_s: float = 0  # added to each stage's forward and backward
    step_s: float = 0  # added to the step
    buffer_bytes: float = 0  # held by every rank

    @property
    def stages_by_rank(self) -> list[list[int]]:
        return stages_by_rank(*self.shape[:3])


class Run(NamedTuple):
    """Consecutive layers of one kind under one option."""

    row: Row
    option: int
    layers: int
    end: int  # the model's layers up to and including these

    @property
    def cost(self) -> Pass:
        return self.row.under(self.option)


def stage_runs(table: Table, split: Split) -> list[list[Run]]:
    stages = []
    start = 0
    for counts in split:
        runs: list[Run] = []
        for option, count in enumerate(counts):
            runs += _runs(table, option, start, start + count)
            start += count
        stages.append(runs)
    stages[0].insert(0, Run(table.first, -1, 1, 0))
    stages[-1].append(Run(table.last, -1, 1, start))
    return stages


def _runs(table: Table, option: int, start: int, end: int) -> Iterator[Run]:
    layers = table.layers
    for index in range(start + 1, end + 1):
        if index == end or layers[index] != layers[start]:
            yield Run(table.rows[layers[start]], option, index - start, index)
            start = index


def slot_times(cost: Pass, shape: Shape) -> tuple[float, float, float]:
    """Its time in a forward, a backward and a weight-gradient slot."""
    late_s = cost.weight_s if SCHEDULES[shape.schedule].splits_backward else 0
    return cost.forward_s, cost.backward_s - late_s, late_s


def durations(table: Table, stages: list[list[Run]]) -> list[float]:
    """The time of each slot of `pipeline.Graph`."""
    count = len(stages)
    times = [table.pass_s] * (2 * count) + [0.0] * count
    for stage, runs in enumerate(stages):
        for run in runs:
            for direction, time_s in enumerate(slot_times(run.cost, table.shape)):
                times[direction * count + stage] += run.layers * time_s
    return times


class Timing(NamedTuple):
    pipeline_s: float
    tails_s: list[float]  # by rank
    step_s: float
    path: Path


def time_step(table: Table, stages: list[list[Run]]) -> Timing:
    """The pipeline, then the slowest rank's tail."""
    times = durations(table, stages)
    path = critical_path(table.shape, times, table.hops_s)
    pipeline_s = path.length_s(times, table.hops_s)
    tails = [sum(run.layers * run.row.tail_s for s in own for run in stages[s]) for own in table.stages_by_rank]
    return Timing(pipeline_s, tails, pipeline_s + max(tails) + table.step_s, path)
