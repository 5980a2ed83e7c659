"""The bound without a pipeline. There is only one split, so its time is exact, and its memory all but so."""

from collections.abc import Sequence

import numpy as np

from planner.optimize.balance.stretches import FULL, PLAIN, Array, kinds_before
from planner.optimize.bounds.choices import SAVED, TIME, WORKSPACE, pass_columns
from planner.optimize.bounds.geometry import warm_up_shape
from simulator.cost.table import Table
from simulator.step.in_flight import after_warm_up


def single_stage_bounds_s(
    table: Table, module_costs: Array, counts: Sequence[Sequence[int]], limit_bytes: float
) -> Array:
    """By recompute choice; infinite where it does not fit. The arguments are those of `layout_bounds`."""
    before = kinds_before(table.layers)
    all_layers = before[-1]
    recomputed = before[np.minimum(np.concatenate(counts), len(table.layers))]  # by choice and kind
    costs = np.repeat(module_costs, [len(own) for own in counts], axis=0)
    plain = costs[:, :-1]
    head = costs[:, -1]
    full = np.array([pass_columns(row.under(FULL)) for row in table.rows])
    ends = head + pass_columns(table.first.under(PLAIN))
    whole = recomputed @ full + ((all_layers - recomputed)[:, :, None] * plain).sum(axis=1) + ends

    rows = (*table.rows, table.first, table.last)
    tail_s, static_bytes = [*all_layers, 1, 1] @ np.array([(row.tail_s, row.static_bytes) for row in rows])
    step_s = table.shape.micro_batches * (whole[:, TIME] + 2 * table.pass_s) + tail_s + table.step_s

    # The peak comes as the head's backward starts, or the last layer's. An earlier layer seldom needs more.
    last_kind = table.layers[-1]
    is_recomputed = recomputed.sum(axis=1) == len(table.layers)
    last_layer_bytes = np.where(is_recomputed, full[last_kind, WORKSPACE], plain[:, last_kind, WORKSPACE])
    workspace_bytes = np.maximum(head[:, WORKSPACE], last_layer_bytes - head[:, SAVED])
    (in_flight,) = after_warm_up(warm_up_shape(table.shape), 0).held
    needed_bytes = static_bytes + table.buffer_bytes + in_flight * whole[:, SAVED] + workspace_bytes
    return np.where(needed_bytes > limit_bytes, np.inf, step_s)
