"""Each pipeline rank's peak of allocated memory."""

from operator import mul
from typing import NamedTuple

from simulator.cost.table import Run, Table
from simulator.schedules import SCHEDULES
from simulator.step.pipeline import peak_moments


class Peak(NamedTuple):
    static_bytes: float
    saved_bytes: float
    temporary_bytes: float  # with the rank's buffers
    host_bytes: float
    held: tuple[int, ...]  # micro-batches in flight for each chunk; all 0 if the optimizer step is the peak

    @property
    def allocated_bytes(self) -> float:
        return self.static_bytes + self.saved_bytes + self.temporary_bytes


def stage_workspace(table: Table, runs: list[Run]) -> tuple[float, Run | None]:
    """The most that a stage's backward adds to what the stage saved, and the layers at whose end it does."""
    frees = not SCHEDULES[table.shape.schedule].splits_backward
    freed, most, where = 0.0, 0.0, None
    for run in reversed(runs):
        cost = run.cost
        if cost.workspace_bytes - freed > most:
            most, where = cost.workspace_bytes - freed, run
        freed += frees * run.layers * cost.saved_bytes
    return most, where


def peaks(table: Table, stages: list[list[Run]]) -> list[Peak]:
    result = []
    for own, moments in zip(table.stages_by_rank, peak_moments(table.shape), strict=True):
        chunks = [stages[stage] for stage in own]
        static = sum(run.layers * run.row.static_bytes for runs in chunks for run in runs)
        update = sum(run.layers * run.row.update_bytes for runs in chunks for run in runs)
        saved = [sum(run.layers * run.cost.saved_bytes for run in runs) for runs in chunks]
        on_host = [sum(run.layers * run.cost.host_bytes for run in runs) for runs in chunks]
        workspace = [stage_workspace(table, runs)[0] for runs in chunks]
        worst = (0.0, update, (0,) * len(own))
        for held, chunk in moments:
            in_flight, extra = sum(map(mul, held, saved)), 0 if chunk is None else workspace[chunk]
            if in_flight + extra > worst[0] + worst[1]:
                worst = in_flight, extra, held
        host = max(sum(map(mul, held, on_host)) for held, _ in moments) if any(on_host) else 0
        result.append(Peak(static, worst[0], worst[1] + table.buffer_bytes, host, worst[2]))
    return result
