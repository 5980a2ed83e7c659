"""The bound from one rank at a time: it must do its own work, and can hold only the layers that fit.

For every recompute choice, rank and number of layers held, `rank_times` finds the least that the step can take:

    micro-batches x the rank's time for one + the time in which it has to wait + gradient sync and the optimizer,

or infinity if so many layers cannot fit. `least_maximum` then hands out the model's layers so that the worst rank is as
good as it can be. Any real split hands them out in some way, so it is no faster than that.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import PLAIN, Array, Indices
from planner.optimize.bounds.choices import RecomputeChoices
from planner.optimize.bounds.geometry import Geometry
from simulator.cost.table import Table
from simulator.schedules import SCHEDULES


class RankTimes(NamedTuple):
    """By choice, rank and layers held."""

    load_s: Array  # one micro-batch's forward and backward on the rank
    step_s: Array


def rank_times(
    table: Table, choices: RecomputeChoices, limits_bytes: Array, rules: SplitRules, counts: Geometry
) -> RankTimes:
    shape = table.shape
    by_kind = np.array([(row.static_bytes, row.tail_s) for row in table.rows]).T
    static_bytes, layers_tail_s = least_sum(by_kind, counts.layers, counts.most_by_kind)

    embedding = table.first.under(PLAIN)
    ends_s = counts.has_embedding * (embedding.forward_s + embedding.backward_s) + counts.has_head * choices.head_s
    ends_s += 2 * shape.vpp * table.pass_s
    layers_s = least_sum(choices.layer_s, counts.layers, counts.most_by_kind)
    if shape.vpp == 1 or rules.recomputes_freely:  # then the count is the rank's total
        recomputed = np.minimum(choices.full_layers, counts.layers)
    else:
        recomputed = least_recomputed(shape.vpp, choices, counts)
    # A rank may spend some of its count on skipped layers.
    rerun_s = np.maximum(recomputed - counts.most_skipped, 0) * choices.rerun_s
    load_s = layers_s + rerun_s + ends_s + counts.impossible_s

    needed_bytes = least_activation_bytes(choices, rules, counts) + static_bytes
    overfull = needed_bytes > room_for_layers_bytes(table, choices, limits_bytes, counts)
    # With fewer layers than the rank must hold, the counts mean nothing. They must not rule out larger numbers.
    load_s[overfull & (counts.layers >= counts.fewest_layers[:, None])] = np.inf

    # The step ends with the slowest rank's tail, which is no shorter than this rank's own, nor than the mean.
    ends_tail_s = counts.has_embedding * table.first.tail_s + counts.has_head * table.last.tail_s
    tail_s = np.maximum(layers_tail_s + ends_tail_s, mean_tail_s(table, counts))
    idle_s = fill_and_drain_s(table, choices, counts)
    if shape.schedule == "interleaved" and shape.vpp > 1:
        idle_s = np.maximum(idle_s, _first_gradient_wait_s(table, counts))
    return RankTimes(load_s, shape.micro_batches * load_s + (idle_s + table.step_s + tail_s))


class LeastMaximum(NamedTuple):
    """By choice."""

    bound: Array
    too_narrow: bool  # the best choice fits only with more layers on a rank than were tried; more may raise its bound


def least_maximum(times: Array, counts: Geometry, layers: int) -> LeastMaximum:
    """The least that the largest of the ranks' `times` can be, when they share out so many layers.

    `times` is by choice, rank and layers held, and never falls as a rank's layers grow. Read entry n of a rank as the
    price of its n-th layer. Under a limit T, a rank can hold as many layers as it has prices up to T. So all layers
    find a place exactly when `layers` prices are at most T, and the least such T is the `layers`-th smallest price.
    """
    choice_count, rank_count, columns = times.shape
    prices = times[:, :, 1:].reshape(choice_count, -1)
    if prices.shape[1] >= layers:
        within_columns = np.partition(prices, layers - 1, axis=1)[:, layers - 1]
    else:
        within_columns = np.full(choice_count, np.inf)

    bound = within_columns
    if columns <= counts.most_layers:  # a rank may hold more, and is then at least as slow as in its last column
        bound = np.minimum(bound, times[:, :, -1].min(1))
    with_fewest_layers = times[:, np.arange(rank_count), counts.fewest_layers]
    bound = np.maximum(bound, with_fewest_layers.max(1))
    best = bound.argmin()
    return LeastMaximum(bound, too_narrow=bool(bound[best] < within_columns[best] == np.inf))


def least_sum(values: Array, layers: Array, most_by_kind: Array) -> Array:
    """The least that `values`, by choice and kind, add up to over so many layers, with at most so many of each kind.

    The least sum takes the cheapest kinds first, until it stops within some kind. To find it without sorting, charge
    every layer as one kind, and refund the difference for all the cheaper layers that there may be. Each such charge is
    at most the least sum, and the one for the kind where it stops equals it. So the largest is exact.
    """
    choice_count, kind_count = values.shape
    if kind_count == 1:
        return values[:, :, None] * layers
    differences = np.maximum(values[:, :, None] - values[:, None, :], 0)  # by choice, charged kind and cheaper kind
    refunds = differences @ most_by_kind.reshape(kind_count, -1)
    refunds = refunds.swapaxes(0, 1).reshape(kind_count, choice_count, *most_by_kind.shape[1:])
    charges = values.T[:, :, None, None] * layers
    least: Array = (charges - refunds).max(0)
    return least


def least_recomputed(vpp: int | Indices, choices: RecomputeChoices, counts: Geometry) -> Array:
    """How many of a rank's layers are recomputed whole, if each of its chunks recomputes up to the count."""
    in_one_chunk = np.minimum(choices.full_layers, counts.layers)
    in_filled_chunks = np.minimum(choices.full_layers, counts.smallest_chunk) * counts.filled_chunks
    most_plain = vpp * np.maximum(counts.largest_chunk - choices.full_layers, 0)
    least = np.maximum(np.maximum(in_one_chunk, in_filled_chunks), counts.layers - most_plain)
    recomputed: Array = np.minimum(counts.layers, least)
    return recomputed


def least_activation_bytes(choices: RecomputeChoices, rules: SplitRules, counts: Geometry) -> Array:
    """Every layer pass in flight saves the least that any layer does. Those that are not recomputed whole save more."""
    if rules.recomputes_freely:  # the rank's count goes to the chunk where it spares most
        most_recomputed = choices.full_layers * counts.most_chunk_passes
    else:
        most_recomputed = choices.full_layers * counts.chunk_passes
    plain_passes = np.maximum(counts.least_in_flight - most_recomputed, 0)
    beyond_least = least_sum(choices.sparable_bytes, plain_passes, counts.most_by_kind * counts.most_chunk_passes)
    # Recompute does not shrink the layer whose backward runs: what it does not save, it rebuilds in its workspace.
    rebuilt_bytes = choices.least_peak_bytes - choices.least_saved_bytes - choices.least_workspace_bytes
    beyond_least = np.maximum(beyond_least, counts.starts_on_layer * rebuilt_bytes)
    return counts.least_in_flight * choices.least_saved_bytes + beyond_least


def room_for_layers_bytes(table: Table, choices: RecomputeChoices, limits_bytes: Array, counts: Geometry) -> Array:
    """A rank's limit, less its buffers, the embedding, the head, and the workspace of its first backward."""
    ends = counts.has_embedding * table.first.static_bytes + counts.has_head * table.last.static_bytes
    ends = ends + counts.embedding_passes * table.first.under(PLAIN).saved_bytes
    workspace = np.maximum(
        counts.starts_on_layer * choices.least_workspace_bytes, counts.starts_on_head * choices.head_workspace_bytes
    )
    head_activations = counts.head_passes * choices.head_saved_bytes
    room: Array = limits_bytes[:, None] - table.buffer_bytes - ends - workspace - head_activations
    return room


def fill_and_drain_s(table: Table, choices: RecomputeChoices, counts: Geometry) -> Array:
    """A rank is idle until the first micro-batch reaches it, and again while its last gradient travels back."""
    shape = table.shape
    hops_s: Array = np.cumsum([0, *table.hops_s[: shape.pp - 1]])[:, None]
    if SCHEDULES[shape.schedule].splits_backward:  # the way back overlaps the weights' gradients
        forward_s: float = min(cost.forward_s for row in table.rows for cost in row.options if cost)
        return counts.earlier_layers * forward_s + hops_s
    layer_s: Array = choices.layer_s.min(1)[:, None, None]
    return counts.earlier_layers * layer_s + 2 * (hops_s + table.pass_s * counts.ranks)


def _first_gradient_wait_s(table: Table, counts: Geometry) -> Array:
    """Another bound on a rank's idle time, under interleaving. It is the stronger one for the early ranks.

    No backward can start before the first micro-batch has gone forward through the whole model, and its gradient has
    come back through the later ranks' last chunks. Until then the rank has only its warm-up to do, and is idle for the
    rest. At the end it is idle again, while its last gradient passes the earlier ranks' first chunks.
    """
    shape = table.shape
    forwards_s = np.array([[cost.forward_s for cost in row.options if cost] for row in table.rows])
    backward_s = min(cost.backward_s for row in table.rows for cost in row.options if cost)
    if forwards_s.max() > forwards_s.min() + backward_s:
        return np.zeros(1)  # one more layer might shorten the wait by more than its work, and times must never fall

    embedding_s = table.first.under(PLAIN).forward_s
    head_s = table.last.under(PLAIN).forward_s
    whole_forward_s = forwards_s.min(1) @ counts.kind_counts + embedding_s + head_s
    whole_forward_s = whole_forward_s + shape.stages * table.pass_s + sum(table.hops_s)

    # The largest sum is the least sum of the negated values, negated.
    most_passes_by_kind = counts.most_by_kind * counts.most_chunk_passes
    warm_up_s = -least_sum(-forwards_s.max(1)[None], counts.most_in_flight, most_passes_by_kind)[0]
    ends_s = counts.chunk_passes * table.pass_s + counts.embedding_passes * embedding_s + counts.head_passes * head_s
    warm_up_s += ends_s

    later_chunks = np.maximum(shape.pp - 2 - counts.ranks, 0)  # the very last may be empty
    backward_layers = later_chunks * counts.smallest_chunk + counts.earlier_layers
    wait_s: Array = whole_forward_s - warm_up_s + backward_layers * backward_s + (shape.pp - 1) * table.pass_s
    return wait_s


def mean_tail_s(table: Table, counts: Geometry) -> float:
    layers_s = sum(row.tail_s * count for row, count in zip(table.rows, counts.kind_counts.tolist(), strict=True))
    return float(layers_s + table.first.tail_s + table.last.tail_s) / table.shape.pp
