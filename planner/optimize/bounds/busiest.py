"""A lower bound on the busiest rank's time for one micro-batch, when memory is short.

The early ranks of a pipeline hold the most micro-batches in flight, so they run out of memory first. There are two ways
out, and each costs time: the early ranks recompute, or the late ranks take over some of their layers. The bound tries
a few amounts of the second, finds the least recompute that each leaves, and takes the cheapest.

Only the model's main layer kinds are counted, each as cheap and as small as the least of them. Leaving layers out
can only lower the bound. Arrays are by option (a sharding with a schedule) and expert grid, unless they say otherwise.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.bounds.geometry import Array

# The layers of the fullest late rank, against an even split, at which one case ends and the next begins.
LATE_LOADS = np.array([1, 1.1, 1.25, 1.6])[:, None, None]


class MainLayer(NamedTuple):
    """A layer that is nowhere dearer than any of the main kinds."""

    layers: float  # in the model
    time_s: Array  # forward and backward
    idle_s: Array  # that its backward waits for sharded weights anyway, and that recompute may use for nothing
    static_bytes: Array
    saved_bytes: Array  # by expert grid
    rerun_s: Array  # by expert grid and way to recompute: each module, and the whole layer
    spared_bytes: Array  # likewise


def busiest_rank_s(layer: MainLayer, pp: Array, room_bytes: Array, in_flight: Array) -> Array:
    """`room_bytes` is what an early rank has for its layers, and `in_flight` the passes that it holds of each.

    Let L be the layers of the fullest late rank, and k[0] < k[1] < ... the limits from `LATE_LOADS`. Every split falls
    in one case, so the least over the cases is a bound:

    - k[i-1] < L <= k[i]. That rank takes at least k[i-1] + 1 layers' time. The late ranks hold at most k[i] each, so
      some early rank holds its share of all the rest, and must recompute enough to fit them.
    - L > k[-1]. That rank alone decides.
    """
    early_ranks = np.ceil(pp / 2)
    late_ranks = pp - early_ranks
    even_share = np.ceil(layer.layers / pp)
    most_late = np.ceil(even_share * LATE_LOADS)  # from here on the first axis is the case

    least_early = np.ceil((layer.layers - late_ranks * most_late) / early_ranks)
    layers = least_early.clip(min=1)
    pass_room_bytes = (room_bytes / layers - layer.static_bytes) / in_flight
    added_s = (_least_rerun_s(layer, pass_room_bytes) - layer.idle_s).clip(min=0)
    early_s = np.where(least_early < 1, 0, layers * (layer.time_s + added_s))

    # In the first case no late rank need be full, but some rank holds an even share.
    least_late = np.concatenate([even_share[None], most_late[:-1] + 1])
    within_limits_s = np.maximum(least_late * layer.time_s, early_s).min(axis=0)
    beyond_limits_s = np.where(late_ranks > 0, (most_late[-1] + 1) * layer.time_s, np.inf)
    bound_s: Array = np.minimum(within_limits_s, beyond_limits_s)
    return bound_s


def _least_rerun_s(layer: MainLayer, room_bytes: Array) -> Array:
    """The least time in which recompute can bring a layer's saved bytes down to `room_bytes`.

    If each way to recompute could be had by the fraction, this would be a fractional knapsack, and that can only be
    cheaper. Its dual puts a price on a byte: the bytes to spare at that price, less what each cheaper way gains against
    it, is a lower bound. The best price is that of one of the ways, so all of those are tried.
    """
    spared_bytes = layer.spared_bytes.clip(min=1)
    prices = layer.rerun_s / spared_bytes  # seconds a byte, by expert grid and way
    gains_s = prices[:, :, None] * spared_bytes[:, None, :] - layer.rerun_s[:, None, :]  # at each price, of each way
    rebates_s = gains_s.clip(min=0).sum(axis=-1)
    excess_bytes = layer.saved_bytes - room_bytes
    least_s = (excess_bytes[..., None] * prices - rebates_s).max(axis=-1).clip(min=0)
    return np.where(room_bytes < 0, np.inf, least_s)
