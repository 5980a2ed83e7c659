"""Each pipeline rank's peak of allocated memory.

A rank always holds its static bytes: weights, gradients, optimizer state and buffers. On top of those, its peak comes
either in the optimizer step or as some backward starts, with the micro-batches that are then in flight. Each of these
candidates is linear in the layer counts, which lets the balancer state them as constraints.
"""

from operator import mul
from typing import NamedTuple

from simulator.cost.table import LayerRun, Table
from simulator.schedules import SCHEDULES
from simulator.step.in_flight import Moment, peak_moments


class Peak(NamedTuple):
    static_bytes: float
    saved_bytes: float
    temporary_bytes: float  # with the rank's buffers
    host_bytes: float
    held: tuple[int, ...]  # micro-batches in flight for each chunk; all 0 if the optimizer step is the peak
    in_backward_bytes: float = 0  # the most above the static bytes and buffers in any backward, be it the peak or not

    @property
    def allocated_bytes(self) -> float:
        return self.static_bytes + self.saved_bytes + self.temporary_bytes


def stage_workspace(table: Table, runs: list[LayerRun]) -> tuple[float, LayerRun | None]:
    """The most that a stage's backward adds to what the stage saved, and the layers at whose end it does."""
    frees_as_it_goes = not SCHEDULES[table.shape.schedule].splits_backward
    freed_bytes = 0.0
    most_bytes = 0.0
    where = None
    for run in reversed(runs):
        cost = run.cost
        if cost.workspace_bytes - freed_bytes > most_bytes:
            most_bytes = cost.workspace_bytes - freed_bytes
            where = run
        if frees_as_it_goes:
            freed_bytes += run.layers * cost.saved_bytes
    return most_bytes, where


def peaks(table: Table, stages: list[list[LayerRun]]) -> list[Peak]:
    """By pipeline rank."""
    return [
        _rank_peak(table, [stages[stage] for stage in own_stages], moments)
        for own_stages, moments in zip(table.stages_by_rank, peak_moments(table.shape), strict=True)
    ]


def _rank_peak(table: Table, chunks: list[list[LayerRun]], moments: tuple[Moment, ...]) -> Peak:
    static_bytes = 0.0
    update_bytes = 0.0
    saved_by_chunk = [0.0] * len(chunks)
    offloaded_by_chunk = [0.0] * len(chunks)
    for index, runs in enumerate(chunks):
        for run in runs:
            cost = run.cost
            static_bytes += run.layers * run.row.static_bytes
            update_bytes += run.layers * run.row.update_bytes
            saved_by_chunk[index] += run.layers * cost.saved_bytes
            offloaded_by_chunk[index] += run.layers * cost.host_bytes
    workspace_by_chunk = [stage_workspace(table, runs)[0] for runs in chunks]

    # Start from the optimizer step, in which nothing is in flight.
    peak_saved_bytes = 0.0
    peak_temporary_bytes = update_bytes
    peak_held = (0,) * len(chunks)
    in_backward_bytes = 0.0
    for held, chunk in moments:
        saved_bytes = sum(map(mul, held, saved_by_chunk))
        temporary_bytes = 0 if chunk is None else workspace_by_chunk[chunk]
        in_backward_bytes = max(in_backward_bytes, saved_bytes + temporary_bytes)
        if saved_bytes + temporary_bytes > peak_saved_bytes + peak_temporary_bytes:
            peak_saved_bytes = saved_bytes
            peak_temporary_bytes = temporary_bytes
            peak_held = held

    host_bytes = 0.0
    if any(offloaded_by_chunk):
        host_bytes = max(sum(map(mul, moment.held, offloaded_by_chunk)) for moment in moments)
    temporary_bytes = peak_temporary_bytes + table.buffer_bytes
    return Peak(static_bytes, peak_saved_bytes, temporary_bytes, host_bytes, peak_held, in_backward_bytes)
