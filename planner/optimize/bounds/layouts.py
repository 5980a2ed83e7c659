"""Lower bounds on the step time of every split of a layout, for all its recompute choices at once.

Four facts give them. A rank must do its own work, after the first micro-batch reaches it. Layers are whole, and a
rank holds only as many as fit. All ranks together must hold, and work through, the whole model. And under 1F1B the
busiest rank also waits for a round trip at each end of the step.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.splits import Freedom
from planner.optimize.bounds.geometry import Array, Geometry, geometry
from simulator.cost.table import Pass, Table
from simulator.schedules import SCHEDULES


def pass_columns(cost: Pass) -> tuple[float, float, float]:
    return cost.forward_s + cost.backward_s, cost.saved_bytes, cost.workspace_bytes


class _Choices(NamedTuple):
    """Recompute choices side by side: the first axis of each array."""

    full_layers: Array  # leading layers of each stage recomputed whole
    layer_s: Array  # by kind; the least that a layer takes
    saved_bytes: Array  # by kind, when it is not recomputed whole
    rerun_s: Array  # the least that recomputing a layer adds
    kept_bytes: Array  # the least that any layer saves
    workspace_bytes: Array
    last_s: Array
    last_saved_bytes: Array
    last_workspace_bytes: Array


def _choices(table: Table, costs: Array, counts: Sequence[Sequence[int]]) -> _Choices:
    full_layers = np.concatenate(counts).astype(float)[:, None, None]
    costs = np.repeat(costs, [len(some) for some in counts], axis=0)
    plain, full = costs[:, :-1], np.array([pass_columns(row.under(0)) for row in table.rows])
    # Recompute can be the faster way, as when it spares a copy to the host.
    least = np.where(full_layers > 0, np.minimum(plain, full), plain)
    by_choice = [(full[:, 0] - least[..., 0]).min(1), *least[..., 1:].min(1).T, *costs[:, -1].T]
    return _Choices(full_layers, least[..., 0], plain[..., 1], *np.array(by_choice)[:, :, None, None])


def layout_bounds(
    table: Table, costs: Array, counts: Sequence[Sequence[int]], limits_bytes: Array, freedom: Freedom
) -> list[list[float]]:
    """For each set of modules, a bound for each of its counts of recomputed layers; infinite where nothing fits.

    `costs` has `pass_columns` by set of modules and by kind, with the head last. `table` gives all the rest.
    """
    lengths, shape, layers = [len(some) for some in counts], table.shape, table.layers
    starts = np.cumsum([0, *lengths[:-1]])
    pooled = freedom.granularity in ("rank", "stage")  # each rank takes the count that suits it
    # Beyond two periods, more micro-batches change nothing that is counted.
    short = shape._replace(micro_batches=min(shape.micro_batches, 2 * shape.pp + 2))

    def by_rank(skip: int) -> tuple[Array, Array, _Choices, Geometry]:
        kinds, total = sorted(set(layers[skip:])), len(layers) - skip
        part = table._replace(rows=tuple(table.rows[kind] for kind in kinds))
        choices = _choices(part, costs[:, [*kinds, -1]], counts)
        for width in (min(total, 3 * total // (2 * shape.pp) + 3), total):
            counted = geometry(short, layers, freedom, width, skip)
            times = np.array(_rank_times(part, choices, limits_bytes, freedom, counted))
            if len(kinds) > 1:  # dealing needs times that never fall as a rank's layers grow
                times = np.minimum.accumulate(times[..., ::-1], axis=-1)[..., ::-1]
            if pooled:
                times = np.repeat(np.minimum.reduceat(times, starts, axis=1), lengths, axis=1)
            dealt, sure = _deal(times[1], counted, total)
            if np.all(np.isfinite(dealt) | np.isinf(sure)):
                break
        return sure, _deal(times[0], counted, total)[1] if shape.schedule == "1f1b" else np.zeros(1), choices, counted

    # Each of several ranks might count on holding the few light layers that open a model, so also try without them.
    skip = _opening_layers(layers) * (shape.pp > 1)
    bounds, busiest_s, choices, counted = by_rank(skip)
    if skip and bounds.min() < np.inf:
        all_bounds, all_busiest_s, choices, counted = by_rank(0)
        bounds, busiest_s = np.maximum(bounds, all_bounds), np.maximum(busiest_s, all_busiest_s)
    if shape.pp > 1 and bounds.min() < np.inf:
        recomputing = choices._replace(rerun_s=0 * choices.rerun_s) if pooled else choices
        if len(table.rows) > 1:
            bounds = np.maximum(bounds, _together(table, recomputing, limits_bytes, counted, pooled=pooled))
        if shape.schedule == "1f1b":
            bounds = np.maximum(bounds, _round_trips(table, recomputing, counted, busiest_s))
    flat = bounds.tolist()
    return [flat[start : start + length] for start, length in zip(starts, lengths, strict=True)]


@lru_cache(maxsize=16)
def _opening_layers(layers: tuple[int, ...]) -> int:
    """The leading layers whose kinds are gone by the last quarter of the model, such as sub-models."""
    lasting = set(layers[len(layers) * 3 // 4 :])
    return next(index for index, kind in enumerate(layers) if kind in lasting)


def _deal(times: Array, counted: Geometry, total: int) -> tuple[Array, Array]:
    """The least that the largest entry can be when the layers are dealt out: within the columns, and for sure."""
    flat = times[:, :, 1:].reshape(len(times), -1)
    dealt = (
        np.partition(flat, total - 1, axis=1)[:, total - 1] if flat.shape[1] >= total else np.full(len(flat), np.inf)
    )
    # A rank with more layers than there are columns is at least as slow as in the last.
    sure = np.minimum(dealt, times[:, :, -1].min(1)) if times.shape[2] <= counted.most else dealt
    return dealt, np.maximum(sure, times[:, np.arange(times.shape[1]), counted.fewest].max(1))


def _least_sum(values: Array, layers: Array, most_by_kind: Array) -> Array:
    """The least that `values`, by choice and kind, add up to over so many layers with at most so many of each kind."""
    if values.shape[1] == 1:
        return values[:, :, None] * layers
    # Charge every layer as one kind, and refund all the cheaper ones that there may be. The best charge is exact.
    refunds = (values[:, :, None] - values[:, None, :]).clip(0) @ most_by_kind.reshape(len(most_by_kind), -1)
    charged = values.T[:, :, None, None] * layers
    least: Array = (charged - refunds.swapaxes(0, 1).reshape(*values.T.shape, *most_by_kind.shape[1:])).max(0)
    return least


def _rank_times(table: Table, c: _Choices, limits_bytes: Array, freedom: Freedom, g: Geometry) -> tuple[Array, Array]:
    """By choice, rank and layers held: a micro-batch's time on the rank, and the step that this forces."""
    shape, first, last, entry = table.shape, table.first, table.last, table.first.under(-1)
    recomputed, spared = np.minimum(c.full_layers, g.layers), c.full_layers * g.held
    if freedom.granularity == "stage" and freedom.counts is None:  # the count is a rank's total, wherever it helps most
        spared = c.full_layers * g.most_held
    elif shape.vpp > 1:
        in_each = np.minimum(c.full_layers, g.least_inner) * g.sure_chunks
        beyond = g.layers - shape.vpp * (g.largest_chunk - c.full_layers).clip(0)
        recomputed = np.minimum(g.layers, np.maximum(np.maximum(recomputed, in_each), beyond))
    above = c.saved_bytes - c.kept_bytes[:, 0]
    plain = _least_sum(above, (g.in_flight - spared).clip(0), g.most_by_kind * g.most_held)
    in_flight = g.in_flight * c.kept_bytes + plain
    static, tail = _least_sum(
        np.array([(row.static_bytes, row.tail_s) for row in table.rows]).T, g.layers, g.most_by_kind
    )
    fixed = g.has_first * first.static_bytes + g.has_last * last.static_bytes + g.first_held * entry.saved_bytes
    workspace = np.maximum(g.workspace_counts * c.workspace_bytes, g.head_runs * c.last_workspace_bytes)
    room = limits_bytes[:, None] - table.buffer_bytes - fixed - workspace - g.last_held * c.last_saved_bytes
    ends_s = g.has_first * pass_columns(entry)[0] + g.has_last * c.last_s + 2 * shape.vpp * table.pass_s
    load = _least_sum(c.layer_s, g.layers, g.most_by_kind) + recomputed * g.counts_all * c.rerun_s + ends_s + g.possible
    load[(in_flight + static > room) & (g.layers >= g.fewest[:, None])] = np.inf
    tail = np.maximum(tail + (g.has_first * first.tail_s + g.has_last * last.tail_s), _mean_tail_s(table, g))
    idle_s = _lead_s(table, c, g)
    if shape.schedule == "interleaved" and shape.vpp > 1:
        idle_s = np.maximum(idle_s, _first_gradient_wait_s(table, g))
    return load, shape.micro_batches * load + (idle_s + table.step_s + tail)


def _first_gradient_wait_s(table: Table, g: Geometry) -> Array:
    """A rank's first gradient comes after a whole forward, of which its warm-up fills only a part. Then it drains."""
    pp, first, last = table.shape.pp, table.first.under(-1).forward_s, table.last.under(-1).forward_s
    forwards = np.array([[cost.forward_s for cost in row.options if cost] for row in table.rows])
    backward_s = min(cost.backward_s for row in table.rows for cost in row.options if cost)
    if forwards.max() > forwards.min() + backward_s:  # then one more layer might lower the bound
        return np.zeros(1)
    whole_s = forwards.min(1) @ g.kind_counts + first + last + table.shape.stages * table.pass_s + sum(table.hops_s)
    warm_up_s = -_least_sum(-forwards.max(1)[None], g.most_in_flight, g.most_by_kind * g.most_held)[0]
    warm_up_s += g.held * table.pass_s + g.first_held * first + g.last_held * last
    # On its way it passes the later ranks' last chunks, and the last gradient the earlier ranks' first.
    chunks = (pp - 2 - g.ranks).clip(0) * g.least_inner + g.earlier_layers
    wait_s: Array = whole_s - warm_up_s + chunks * backward_s + (pp - 1) * table.pass_s
    return wait_s


def _lead_s(table: Table, c: _Choices, g: Geometry) -> Array:
    """The first micro-batch's way to each rank, and the last one's way back."""
    shape = table.shape
    hops: Array = np.cumsum([0, *table.hops_s[: shape.pp - 1]])[:, None]
    if SCHEDULES[shape.schedule].splits_backward:  # the way back overlaps the weight gradients
        forward_s: float = min(cost.forward_s for row in table.rows for cost in row.options if cost)
        return g.earlier_layers * forward_s + hops
    layer_s: Array = c.layer_s.min(1)[:, None, None]
    return g.earlier_layers * layer_s + 2 * (hops + table.pass_s * g.ranks)


def _mean_tail_s(table: Table, g: Geometry) -> float:
    body_s = sum(row.tail_s * count for row, count in zip(table.rows, g.kind_counts.tolist(), strict=True))
    return float(body_s + table.first.tail_s + table.last.tail_s) / table.shape.pp


def _whole_s(table: Table, c: _Choices, g: Geometry, fullest: Array | int) -> Array:
    """A micro-batch's time through all stages, by choice and by the layers of the fullest stage."""
    recomputed = len(table.layers) * np.minimum(c.full_layers[:, 0] / fullest, 1)
    fixed_s = pass_columns(table.first.under(-1))[0] + 2 * table.shape.stages * table.pass_s
    whole_s: Array = (c.layer_s @ g.kind_counts + fixed_s)[:, None] + c.last_s[:, 0] + recomputed * c.rerun_s[:, 0]
    return whole_s


def _together(table: Table, c: _Choices, limits_bytes: Array, g: Geometry, *, pooled: bool) -> Array:
    """With several kinds, each rank alone might hold only cheap ones. All ranks together hold every layer."""
    shape = table.shape
    lead_s = np.mean(_lead_s(table, c, g), axis=(-2, -1))
    step_s = shape.micro_batches * _whole_s(table, c, g, g.largest_chunk)[:, 0] / shape.pp + lead_s
    static = np.array([row.static_bytes for row in table.rows]) @ g.kind_counts
    room = (
        limits_bytes.sum() - shape.pp * table.buffer_bytes - static - table.first.static_bytes - table.last.static_bytes
    )
    kept, above = c.kept_bytes[:, 0, 0], c.saved_bytes - c.kept_bytes[:, 0]
    spared = np.inf if pooled else c.full_layers[:, 0, 0] * g.held.sum() * above.max(1)
    saved = kept * g.kind_held.sum() + (above @ g.kind_held - spared).clip(0) + c.last_saved_bytes[:, 0, 0]
    return np.where(saved > room, np.inf, step_s + _mean_tail_s(table, g) + table.step_s)


def _round_trips(table: Table, c: _Choices, g: Geometry, busiest_s: Array) -> Array:
    """With W a micro-batch's time through all ranks and t its time on the busiest, 1F1B takes 2W + (M - pp - 1) t.

    The path goes down and back up to that rank, along it to its last forward, and down and back up again.
    """
    pp, count, total = table.shape.pp, table.shape.micro_batches, len(table.layers)
    fullest = np.arange(-(-total // pp), total + 1.0)
    whole, hops = _whole_s(table, c, g, fullest), 2 * sum(table.hops_s)
    pipeline = -(-count // pp) * (whole + hops)
    if count > pp + 1:
        load = fullest * c.layer_s.min(1)[:, None] + np.minimum(c.full_layers[:, 0], fullest) * c.rerun_s[:, 0]
        busiest = np.maximum(np.maximum(busiest_s[:, None], load), whole / pp)
        pipeline = np.maximum(pipeline, 2 * whole + hops + (count - pp - 1) * busiest)
    else:  # a busier rank shortens that path, but lengthens its own
        pipeline = np.maximum(pipeline, 2 * whole * count / (pp + 1))
    bounds: Array = pipeline.min(1) + _mean_tail_s(table, g) + table.step_s
    return bounds
