"""With one chunk a rank: the least that the step takes if a stage is a given stretch, whatever the others hold."""

from collections.abc import Sequence

import numpy as np

from planner.optimize.balance.splits import Range
from planner.optimize.balance.stretches import FULL, PLAIN, Array, Stretches, lengths_of, position_costs
from simulator.cost.table import Table
from simulator.schedules import SCHEDULES
from simulator.step.in_flight import peak_moments


def stretch_bounds_s(
    table: Table, stretches: Stretches, limits_bytes: Sequence[float], sizes: Sequence[Range], *, recomputes: bool
) -> Array:
    """By stage, start and length: the rank's `busy_path` and tail, or infinity if the stage cannot be that stretch."""
    shape = table.shape
    tails_s = [row.tail_s for row in (table.first, table.last, *(table.rows[kind] for kind in table.layers))]
    tail_s = np.maximum(stretches.tail_s, sum(tails_s) / shape.pp)  # the slowest rank's is at least the mean
    own_s = shape.micro_batches * stretches.load_s + tail_s + table.step_s
    passing_s, crossing_s = _passages_s(table, recomputes=recomputes)
    bounds_s: Array = own_s + _way_there_s(passing_s, crossing_s)[:, :, None]
    if shape.schedule in ("1f1b", "zb-h1"):
        bounds_s += _round_trip_waits_s(table, stretches, *_passages_s(table, recomputes=recomputes, both_ways=True))

    lengths = np.arange(own_s.shape[1])
    static_bytes = stretches.static_bytes + table.buffer_bytes
    for stage, (moments, allowed) in enumerate(zip(peak_moments(shape), lengths_of(sizes), strict=True)):
        temporary_bytes = stretches.update_bytes
        for (in_flight,), chunk in moments:
            workspace_bytes = 0 if chunk is None else stretches.workspace_bytes
            temporary_bytes = np.maximum(temporary_bytes, in_flight * stretches.saved_bytes + workspace_bytes)
        overfull = static_bytes + temporary_bytes > limits_bytes[stage]
        bounds_s[stage, overfull | (lengths < allowed.least) | (lengths > allowed.most)] = np.inf
    return bounds_s


def way_there_s(table: Table, *, recomputes: bool) -> Array:
    """By stage and start: what `stretch_bounds_s` counts for the earlier stages."""
    return _way_there_s(*_passages_s(table, recomputes=recomputes))


def _way_there_s(passing_s: Array, crossing_s: Array) -> Array:
    way_s: Array = np.cumsum(passing_s) - passing_s + np.cumsum([0, *crossing_s])[:, None]
    return way_s


def _passages_s(table: Table, *, recomputes: bool, both_ways: bool = False) -> tuple[Array, Array]:
    """The least by which each position, and each stage's start and transfer, hold up a rank that waits for them."""
    each = position_costs(table, PLAIN)
    if recomputes:  # which of the other layers are recomputed depends on the other stages
        each = np.minimum(each, position_costs(table, FULL))
    layer = Stretches(*each)
    crossing_s = np.array(table.hops_s) + table.pass_s
    if SCHEDULES[table.shape.schedule].splits_backward and not both_ways:
        return layer.forward_s, crossing_s
    return layer.forward_s + layer.backward_s, 2 * crossing_s  # the last gradient goes back too


def _round_trip_waits_s(table: Table, stretches: Stretches, passing_s: Array, crossing_s: Array) -> Array:
    """By stage, start and length: the rank's idle time at both ends of a 1F1B step, beyond its filling and draining.

    The first gradient comes only after a round trip through the later stages, and until then the rank has one more
    forward to do for each of them. After its last forward it waits for that round trip again, with as many backwards.
    ZB-H1 has the same order, with at most one weight gradient after each backward.
    """
    shape = table.shape
    starts, lengths = np.indices(stretches.load_s.shape)
    from_position_s = np.append(np.cumsum(passing_s[::-1])[::-1], 0)
    from_stage_s = np.append(np.cumsum(crossing_s[::-1])[::-1], 0)
    round_trip_s = from_position_s[np.minimum(starts + lengths, len(passing_s))] + from_stage_s[:, None, None]
    later_stages = np.arange(shape.pp)[::-1, None, None]
    more_forwards = np.minimum(later_stages, shape.micro_batches - 1)
    waits_s: Array = np.maximum(round_trip_s - more_forwards * stretches.forward_s, 0)
    last_wait_s = np.maximum(round_trip_s - later_stages * (stretches.backward_s + stretches.weight_s), 0)
    # With so few micro-batches that its last forward comes before its first gradient, the two waits are one.
    first_with_both = max(0, shape.pp + 1 - shape.micro_batches)
    waits_s[first_with_both:] += last_wait_s[first_with_both:]
    return waits_s
