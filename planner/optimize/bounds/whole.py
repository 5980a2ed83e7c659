"""Bounds from the pipeline as a whole, which see what no single rank shows."""

import numpy as np

from planner.optimize.balance.stretches import PLAIN, Array
from planner.optimize.bounds.choices import RecomputeChoices
from planner.optimize.bounds.geometry import Geometry
from planner.optimize.bounds.paired import mean_hop_wait_s
from planner.optimize.bounds.ranks import fill_and_drain_s, mean_tail_s
from simulator.arithmetic import ceil_div
from simulator.cost.table import Table, slot_times


def mean_rank_bound_s(
    table: Table, choices: RecomputeChoices, limits_bytes: Array, counts: Geometry, *, alike: bool
) -> Array:
    """By choice: the slowest rank is no faster than the mean, and the ranks' memory together must hold the model.

    With several kinds of layer, each rank taken alone may count on holding only the cheap ones. Somebody has to hold
    the others, and sums over all ranks do not depend on who. `alike`: all ranks recompute the same count.
    """
    shape = table.shape
    work_s = shape.micro_batches * _round_trip_s(table, choices, counts, counts.largest_chunk)[:, 0] / shape.pp
    idle_s = np.mean(fill_and_drain_s(table, choices, counts), axis=(-2, -1))
    idle_s = idle_s + mean_hop_wait_s(shape, table.hops_s)
    step_s = work_s + idle_s + mean_tail_s(table, counts) + table.step_s

    static_bytes = np.array([row.static_bytes for row in table.rows]) @ counts.kind_counts
    room_bytes = limits_bytes.sum() - shape.pp * table.buffer_bytes - static_bytes
    room_bytes = room_bytes - table.first.static_bytes - table.last.static_bytes
    saved_bytes = choices.least_saved_bytes[:, 0, 0] * counts.kind_in_flight.sum()
    if alike:  # otherwise a rank may recompute everything, whatever this choice's count
        sparable_bytes = choices.sparable_bytes
        most_spared_bytes = choices.full_layers[:, 0, 0] * counts.chunk_passes.sum() * sparable_bytes.max(1)
        saved_bytes = saved_bytes + np.maximum(sparable_bytes @ counts.kind_in_flight - most_spared_bytes, 0)
    return np.where(saved_bytes + choices.head_saved_bytes[:, 0, 0] > room_bytes, np.inf, step_s)


def largest_stage_bound_s(table: Table, counts: Geometry) -> float:
    """For every choice and every schedule. It is the bound that matters when there are few micro-batches.

    The first micro-batch goes forward to the largest stage, and that stage does all its forwards. The last micro-batch
    goes on from there, and all the way back. That is one round trip and M - 1 more of the stage's forwards, and the
    same holds for its backwards. Weight gradients that a schedule puts off are not on this chain.
    """
    shape = table.shape
    least_s = np.array([[slot_times(cost, shape) for cost in row.options if cost] for row in table.rows]).min(1)
    ends_s = np.array([slot_times(row.under(PLAIN), shape) for row in (table.first, table.last)]).sum(0)
    forward_s, backward_s, _ = counts.kind_counts @ least_s + ends_s
    layer_forward_s, layer_backward_s, _ = least_s.min(0)
    largest = ceil_div(len(table.layers), shape.stages)
    stage_s = max(largest * layer_forward_s, largest * layer_backward_s, backward_s / shape.stages)
    round_trip_s = forward_s + backward_s + 2 * (sum(table.hops_s) + shape.stages * table.pass_s)
    return float(round_trip_s + (shape.micro_batches - 1) * stage_s + mean_tail_s(table, counts) + table.step_s)


def one_f_one_b_bound_s(table: Table, choices: RecomputeChoices, counts: Geometry, busiest_s: Array) -> Array:
    """By choice: the paths of plain 1F1B, whose bubble no split avoids.

    Let W be one micro-batch's round trip through all ranks, t its time on the busiest rank (at least `busiest_s`), and
    M the number of micro-batches. Three chains of dependent work give a bound each.

    - The first rank has at most pp micro-batches in flight, so the step takes at least ceil(M / pp) round trips.
    - The first micro-batch goes down the pipeline and back up to the busiest rank. That rank works on to its last
      forward, and the last micro-batch goes down and back up. This takes 2W + (M - pp - 1) t.
    - With M <= pp + 1, a larger t shortens that chain, but the busiest rank's own work, M t, grows. The larger of the
      two is least where they meet, at 2 W M / (pp + 1).

    W and t depend on the split only through the size of the fullest stage, so every size is tried.
    """
    pp = table.shape.pp
    micro_batches = table.shape.micro_batches
    layers = len(table.layers)
    fullest = np.arange(ceil_div(layers, pp), layers + 1.0)
    round_trip_s = _round_trip_s(table, choices, counts, fullest)
    hops_s = 2 * sum(table.hops_s)

    in_turn_s = ceil_div(micro_batches, pp) * (round_trip_s + hops_s)
    if micro_batches > pp + 1:
        recomputed = np.minimum(choices.full_layers[:, 0], fullest)
        fullest_s = fullest * choices.layer_s.min(1)[:, None] + recomputed * choices.rerun_s[:, 0]
        pace_s = np.maximum(np.maximum(busiest_s[:, None], fullest_s), round_trip_s / pp)
        through_busiest_s = 2 * round_trip_s + hops_s + (micro_batches - pp - 1) * pace_s
    else:
        through_busiest_s = 2 * round_trip_s * micro_batches / (pp + 1)
    bound_s: Array = np.maximum(in_turn_s, through_busiest_s).min(1) + mean_tail_s(table, counts) + table.step_s
    return bound_s


def _round_trip_s(table: Table, choices: RecomputeChoices, counts: Geometry, fullest: Array | int) -> Array:
    """One micro-batch's work in all stages, by choice and by the layers of the fullest stage.

    Each stage recomputes `full_layers` of its layers, or all of them. That is no smaller a share than in the fullest.
    """
    recomputed = len(table.layers) * np.minimum(choices.full_layers[:, 0] / fullest, 1)
    embedding = table.first.under(PLAIN)
    fixed_s = embedding.forward_s + embedding.backward_s + 2 * table.shape.stages * table.pass_s
    plain_s = (choices.layer_s @ counts.kind_counts + fixed_s)[:, None] + choices.head_s[:, 0]
    round_trip_s: Array = plain_s + recomputed * choices.rerun_s[:, 0]
    return round_trip_s
