"""Lower bounds on the step time of every split of a layout, for all its recompute choices at once.

Three facts give them. A rank must do its own work, after the first micro-batch reaches it. Layers are whole, and a
rank holds only as many as fit. And under 1F1B the busiest rank also waits for a round trip at each end of the step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.search.geometry import Array, Geometry, geometry
from planner.search.splits import Freedom
from simulator.schedules import SCHEDULES
from simulator.table import Pass, Table


class Choices(NamedTuple):
    """Recompute choices side by side. Each array has the shape (choices, 1, 1)."""

    full_layers: Array  # leading layers of each stage recomputed whole
    layer_s: Array  # a plain layer of the commonest kind, forward and backward
    least_layer_s: Array  # of any kind
    saved_bytes: Array
    least_saved_bytes: Array
    workspace_bytes: Array
    all_layers_s: Array
    last_s: Array
    last_saved_bytes: Array
    last_workspace_bytes: Array


def choice_row(plain: Sequence[Pass], last: Pass, counts: Sequence[int]) -> list[float]:
    """The fields of `Choices` after the first. `plain` and `counts` are by kind."""
    times = [cost.forward_s + cost.backward_s for cost in plain]
    saved = [cost.saved_bytes for cost in plain]
    common = counts.index(max(counts))
    return [
        times[common],
        min(times),
        saved[common],
        min(saved),
        min(cost.workspace_bytes for cost in plain),
        sum(count * time_s for count, time_s in zip(counts, times, strict=True)),
        last.forward_s + last.backward_s,
        last.saved_bytes,
        last.workspace_bytes,
    ]


def layout_bounds(
    table: Table, rows: Array, counts: Sequence[Sequence[int]], limits_bytes: Array, freedom: Freedom
) -> list[list[float]]:
    """For each set of modules, a bound for each of its counts of recomputed layers; infinite where nothing fits.

    `rows` has a `choice_row` for each set. `table` gives the rest, and its first option is full recompute.
    """
    total, shape, lengths = len(table.layers), table.shape, [len(some) for some in counts]
    starts = np.cumsum([0, *lengths[:-1]])
    columns = np.vstack([np.concatenate(counts), np.repeat(rows, lengths, axis=0).T])
    choices = Choices(*columns[:, :, None, None])
    pooled = freedom.granularity in ("rank", "stage")  # each rank takes the count that suits it
    # Beyond two periods, more micro-batches change nothing that is counted.
    short = shape._replace(micro_batches=min(shape.micro_batches, 2 * shape.pp + 2))
    for width in (min(total, 3 * total // (2 * shape.pp) + 3), total):
        counted = geometry(short, table.layers, freedom, width)
        loads, steps = _rank_times(table, choices, limits_bytes, freedom, counted)
        if pooled:
            loads, steps = np.minimum.reduceat(loads, starts), np.minimum.reduceat(steps, starts)
        dealt, bounds = _deal(steps, counted, total)
        if np.all(np.isfinite(dealt) | np.isinf(bounds)):
            break
    if shape.schedule == "1f1b" and shape.pp > 1:
        least = Choices(*(column[starts] for column in choices)) if pooled else choices
        busiest = _deal(loads, counted, total)[1]
        bounds = np.maximum(bounds, _round_trips(table, least, busiest))
    if pooled:
        bounds = np.repeat(bounds, lengths)
    flat = bounds.tolist()
    return [flat[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def _deal(times: Array, counted: Geometry, total: int) -> tuple[Array, Array]:
    """The least that the largest entry can be when the layers are dealt out: within the columns, and for sure."""
    flat = times[:, :, 1:].reshape(len(times), -1)
    dealt = (
        np.partition(flat, total - 1, axis=1)[:, total - 1] if flat.shape[1] >= total else np.full(len(flat), np.inf)
    )
    # A rank with more layers than there are columns is at least as slow as in the last.
    sure = np.minimum(dealt, times[:, :, -1].min(1)) if times.shape[2] <= counted.most else dealt
    return dealt, np.maximum(sure, times[:, np.arange(times.shape[1]), counted.fewest].max(1))


class _Spread(NamedTuple):
    """A quantity of the commonest kind, and the least of any."""

    common: float
    least: float

    @classmethod
    def of(cls, values: Sequence[float], table: Table) -> "_Spread":
        return cls(values[max(range(len(values)), key=table.layers.count)], min(values))

    def total(self, counted: Geometry) -> Array:
        return counted.layers * self.common - counted.odd_layers * (self.common - self.least)


def _rerun_s(table: Table, choices: Choices) -> Array:
    """The least that recomputing a layer whole adds to it."""
    added = min(_pass_s(row.under(0)) - _pass_s(row.under(-1)) for row in table.rows)
    plain_s = sum(_pass_s(table.rows[kind].under(-1)) for kind in table.layers)
    return np.where(choices.all_layers_s > plain_s * (1 + 1e-9), 0, max(0, added))  # modules may cost as much


def _pass_s(cost: Pass) -> float:
    return cost.forward_s + cost.backward_s


def _rank_times(table: Table, c: Choices, limits_bytes: Array, freedom: Freedom, g: Geometry) -> tuple[Array, Array]:
    """By choice, rank and layers held: a micro-batch's time on the rank, and the step that this forces."""
    shape, first, rows = table.shape, table.first.under(-1), table.rows
    kept = min(row.under(0).saved_bytes for row in rows)
    by_stage = freedom.granularity == "stage" and freedom.counts is None
    if by_stage:  # the count is then a rank's total, wherever it helps most
        recomputed = np.minimum(c.full_layers, g.layers)
        spared = c.full_layers * g.most_held
    else:
        recomputed = np.maximum(
            np.minimum(c.full_layers, g.least_inner) * g.sure_chunks, np.minimum(c.full_layers, g.layers)
        )
        recomputed = np.minimum(
            g.layers, np.maximum(recomputed, g.layers - shape.vpp * (g.largest_chunk - c.full_layers).clip(0))
        )
        spared = c.full_layers * g.held
    above = (g.in_flight - spared).clip(0) * (c.saved_bytes - kept) - g.odd_layers * g.most_held * (
        c.saved_bytes - c.least_saved_bytes
    )
    workspace = np.maximum(
        g.workspace_counts * c.workspace_bytes * (g.layers > 0), g.head_runs * c.last_workspace_bytes
    )
    fixed = g.has_first * table.first.static_bytes + g.has_last * table.last.static_bytes + table.buffer_bytes
    static = _Spread.of([row.static_bytes for row in rows], table).total(g) + fixed + g.first_held * first.saved_bytes
    memory = static + g.in_flight * kept + above.clip(0) + workspace + g.last_held * c.last_saved_bytes
    ends_s = g.has_first * _pass_s(first) + g.has_last * c.last_s + 2 * shape.vpp * table.pass_s
    load = (
        g.layers * c.layer_s - g.odd_layers * (c.layer_s - c.least_layer_s) + recomputed * _rerun_s(table, c) + ends_s
    )
    load = np.where(memory <= limits_bytes[:, None], load + g.possible, np.inf)
    tail = (
        _Spread.of([row.tail_s for row in rows], table).total(g)
        + g.has_first * table.first.tail_s
        + g.has_last * table.last.tail_s
    )
    hops = np.cumsum([0, *table.hops_s[: shape.pp - 1]])[:, None]
    if SCHEDULES[shape.schedule].splits_backward:  # the way back overlaps the weight gradients
        lead = g.earlier_layers * min(row.under(-1).forward_s for row in rows) + hops
    else:
        lead = g.earlier_layers * c.least_layer_s + 2 * hops + 2 * table.pass_s * np.arange(shape.pp)[:, None]
    return load, shape.micro_batches * load + lead + np.maximum(tail, _mean_tail_s(table)) + table.step_s


def _mean_tail_s(table: Table) -> float:
    body_s = sum(row.tail_s * table.layers.count(kind) for kind, row in enumerate(table.rows))
    return (body_s + table.first.tail_s + table.last.tail_s) / table.shape.pp


def _round_trips(table: Table, c: Choices, busiest_s: Array) -> Array:
    """With W a micro-batch's time through all ranks and t its time on the busiest, 1F1B takes 2W + (M - pp - 1) t.

    The path goes down and back up to that rank, along it to its last forward, and down and back up again.
    """
    pp, count, total = table.shape.pp, table.shape.micro_batches, len(table.layers)
    most = np.arange(-(-total // pp), total + 1.0)  # layers on the fullest rank
    recomputed = total * np.minimum(c.full_layers[:, 0] / most, 1)
    rerun_s = _rerun_s(table, c)[:, 0]
    whole = (
        (c.all_layers_s + c.last_s)[:, 0]
        + _pass_s(table.first.under(-1))
        + 2 * pp * table.pass_s
        + recomputed * rerun_s
    )
    busiest = np.maximum(
        busiest_s[:, None], most * c.least_layer_s[:, 0] + np.minimum(c.full_layers[:, 0], most) * rerun_s
    )
    hops = 2 * sum(table.hops_s)
    if count > pp:
        pipeline = 2 * whole + hops + ((count - pp - 1) * np.maximum(busiest, whole / pp) if count > pp + 1 else 0)
    else:  # a busier rank shortens that path, but lengthens its own
        pipeline = np.maximum(2 * whole * count / (pp + 1), whole + hops)
    pipeline = np.maximum(pipeline, -(-count // pp) * (whole + hops))
    bounds: Array = pipeline.min(1) + _mean_tail_s(table) + table.step_s
    return bounds
